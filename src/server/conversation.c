#include "server/conversation.h"

#include "app/grammar.h"
#include "app/memory.h"
#include "chat/history.h"
#include "chat/messages.h"
#include "constraints/reply.h"
#include "server/budget.h"
#include "server/ollama/context.h"
#include "server/prompt.h"

enum { MAX_TOOLS = 512 };

typedef struct {
    request_params *params;
    conversation *asked;
    fields *request;
} reader;

/* Validates the tools. Returns them if the model is to be told of them, and otherwise NULL. */
static json *read_tools(reader *r) {
    const conversation *c = r->asked;
    json *tools = field_typed(r->request, "tools", json_type_array);
    size_t count = count_of(tools);
    if (count > MAX_TOOLS) {
        field_refuse(r->request, "tools", "has %zu items; the limit is %d", count, MAX_TOOLS);
        return NULL;
    }
    tools_check(r->request, c->named_tool, c->tool_choice == TOOLS_REQUIRED);
    return count > 0 && c->tool_choice != TOOLS_NONE ? tools : NULL;
}

static rule format_rule(grammar *g, conversation *c) {
    return c->format == FORMAT_TEXT ? NOTHING
                                    : schema_compile(g, &c->schema, c->format == FORMAT_OBJECT);
}

bool conversation_constrain(request_params *params, const served_model *s, conversation *c,
                            api_error *error) {
    c->schema.error = error;
    return grammar_finish(&params->grammar, format_rule(&params->grammar, c), s->tokenizer, error);
}

/* Opens the reader of the replies, and builds their grammar if the request needs one. */
static bool prepare_replies(const reader *r, const served_model *s, json *tools) {
    request_params *params = r->params;
    conversation *c = r->asked;
    api_error *error = c->schema.error = r->request->error;
    reply_demands demands = {.tokenizer = s->tokenizer,
                             .content = format_rule(&params->grammar, c),
                             .request = tools ? r->request : NULL,
                             .named_tool = c->named_tool,
                             .needs_call = c->tool_choice == TOOLS_REQUIRED,
                             .one_call = c->one_call,
                             .may_reason = s->thinks && c->thinking != THINK_NO};
    fata_reader_options options = {.size = sizeof options,
                                   .prompt = params->prompts[0].tokens,
                                   .prompt_count = params->prompts[0].count,
                                   .stops = (const char *const *)params->stops,
                                   .stop_count = params->stop_count,
                                   .streams_calls = params->parser_config.streams_calls};
    if (c->budget.is_set) {
        budget_prepare(params, s, c->budget.value);
    }
    return reply_prepare(&params->grammar, &demands, options, &params->parser_config.reader, error);
}

static void set_flag(json *chat, const char *key, bool value) {
    json_object_object_add(chat, key, must(json_object_new_boolean(value)));
}

/* What the request's own variables say comes first. DeepSeek's templates read `thinking`. */
static void add_thinking(json *chat, const served_model *s, const conversation *c) {
    static const char *const switches[] = {"enable_thinking", "thinking"};
    for (size_t i = 0; i < sizeof switches / sizeof *switches; i++) {
        if (c->thinking != THINK_DEFAULT && !member_of(chat, switches[i])) {
            set_flag(chat, switches[i], c->thinking == THINK_YES);
        }
    }
    reasoning_effort effort = traits_nearest_effort(&s->traits, c->effort);
    if (effort != EFFORT_DEFAULT && !member_of(chat, "reasoning_effort")) {
        document_set_text(chat, "reasoning_effort", strview_of(effort_name(effort)));
    }
}

void conversation_read_effort(conversation *c, fields *f, const char *key) {
    int place = field_word(f, key, effort_names, -1);
    c->effort = place < 0 ? c->effort : EFFORT_NONE + (unsigned)place;
    if (c->effort != EFFORT_DEFAULT && c->thinking == THINK_DEFAULT) {
        c->thinking = c->effort == EFFORT_NONE ? THINK_NO : THINK_YES;
    }
}

void conversation_read_budget(conversation *c, fields *f, const char *key) {
    int32_t tokens = (int32_t)field_integer(f, key, -1, INT32_MAX, -1);
    c->budget = tokens < 0 ? c->budget : (optional_number){true, tokens};
}

void conversation_read_thinking(conversation *c, fields *request) {
    fields asked = fields_child(request, "thinking");
    if (asked.object) {
        c->thinking = string_is(field_any(&asked, "type"), "disabled") ? THINK_NO : THINK_YES;
    }
    conversation_read_budget(c, &asked, "budget_tokens");
}

static bool render(const reader *r, const served_model *s, json *tools) {
    const conversation *c = r->asked;
    json *chat = c->variables ? json_object_get(c->variables) : document_object();
    document_share(chat, "messages", c->messages);
    document_share(chat, "tools", tools);
    add_thinking(chat, s, c);
    if (c->continues) {
        set_flag(chat, "continue_final_message", true);
    }
    if (c->omits_generation_prompt) {
        set_flag(chat, "add_generation_prompt", false);
    }
    token_list prompt = {0};
    bool ok = history_render(s->tokenizer, &s->traits, chat, &prompt, r->request->error);
    if (ok && c->context.count > 0) {
        context_continue_chat(s, c->context, chat, &prompt);
    }
    json_object_put(chat);
    if (ok) {
        params_add_tokens(r->params, s, prompt.tokens, prompt.count);
    }
    return ok;
}

bool conversation_read(request_params *params, const served_model *s, conversation *c,
                       fields *request) {
    reader r = {.params = params, .asked = c, .request = request};
    json *tools = read_tools(&r);
    return !request->error->status && render(&r, s, tools) && prepare_replies(&r, s, tools);
}
