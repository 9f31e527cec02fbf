#include "server/conversation.h"

#include "app/json_write.h"
#include "app/memory.h"
#include "grammar/schema.h"
#include "server/history.h"
#include "server/ollama/context.h"
#include "server/prompt.h"

enum { MAX_TOOLS = 512, MAX_BLANKS = 4, TAIL_TOKENS = 16 };

typedef struct {
    request_params *params;
    conversation *asked;
    fields *request;
    bool has_strict_tool;
} reader;

static fields tool_function(const reader *r, size_t index) {
    fields tool = fields_item(r->request, "tools", index);
    const char *type = field_string(&tool, "type");
    if (type && strcmp(type, "function") != 0) {
        field_mismatch(&tool, "type", "function");
    }
    field_required(&tool, "function", json_type_object);
    return fields_child(&tool, "function");
}

/* Validates the tools. Returns them if the model is to be told of them, and otherwise NULL. */
static json *read_tools(reader *r) {
    const conversation *c = r->asked;
    parser_config *config = &r->params->parser_config;
    json *tools = field_typed(r->request, "tools", json_type_array);
    size_t count = count_of(tools);
    if (count > MAX_TOOLS) {
        field_refuse(r->request, "tools", "has %zu items; the limit is %d", count, MAX_TOOLS);
        return NULL;
    }
    bool has_named = !c->named_tool;
    config->names = NEW(char *, count);
    for (size_t i = 0; i < count; i++) {
        fields f = tool_function(r, i);
        const char *name = string_of(field_required(&f, "name", json_type_string)).at;
        field_typed(&f, "parameters", json_type_object);
        r->has_strict_tool |= field_flag(&f, "strict", false);
        has_named = has_named || strcmp(name, c->named_tool) == 0;
        config->names[config->name_count++] = must(strdup(name));
    }
    if (!has_named) {
        field_refuse(r->request, "tool_choice", "names '%.200s', which is not among the tools",
                     c->named_tool);
    } else if (count == 0 && c->tool_choice == TOOLS_REQUIRED) {
        field_refuse(r->request, "tool_choice", "is required, but there are no tools");
    }
    return count > 0 && c->tool_choice != TOOLS_NONE ? tools : NULL;
}

static rule blanks(grammar *g) {
    return grammar_repeat(g, grammar_one_of(g, " \n"), 0, MAX_BLANKS);
}

static optional_number token_of(const reader *r, marker m) {
    int32_t token = r->params->parser_config.tokens.ids[m];
    return (optional_number){token != NO_MARKER_TOKEN, token};
}

/* Matches a marker's token. It matches the marker's text if there is no such token, or as an
 * alternative with `may_spell`. */
static rule marker_rule(const reader *r, marker m, bool may_spell) {
    grammar *g = &r->params->grammar;
    optional_number token = token_of(r, m);
    rule own = token.is_set ? grammar_add(g, (rule_info){RULE_TOKEN, .token = token}) : NOTHING;
    return own && !may_spell ? own : grammar_add_choice(g, own, grammar_literal(g, marker_text(m)));
}

/* Matches any text up to and including a marker. With `may_end`, the reply may end before it. */
static rule until(const reader *r, marker m, bool may_spell, bool may_end) {
    optional_number token = token_of(r, m);
    strview text = strview_of(may_spell || !token.is_set ? marker_text(m) : "");
    return grammar_add(&r->params->grammar,
                       (rule_info){RULE_UNTIL, .min = !may_end, .text = text, .token = token});
}

/* Matches the JSON of a call of any tool that tool_choice allows. */
static rule call_rule(const reader *r) {
    grammar *g = &r->params->grammar;
    const parser_config *config = &r->params->parser_config;
    rule choices = NOTHING;
    buffer head = {0};
    for (size_t i = 0; i < config->name_count; i++) {
        if (r->asked->named_tool && strcmp(config->names[i], r->asked->named_tool) != 0) {
            continue;
        }
        fields f = tool_function(r, i);
        fields schema = fields_child(&f, "parameters");
        bool enforces = r->asked->tool_choice == TOOLS_REQUIRED || field_flag(&f, "strict", false);
        bool takes_none = enforces && !schema.object;
        schema.object = enforces ? schema.object : NULL;
        rule values = takes_none ? grammar_literal(g, "{}") : schema_compile(g, &schema, true);
        buffer_clear(&head);
        fputs("{\"name\": ", buffer_stream(&head));
        json_put_text(head.stream, strview_of(config->names[i]));
        fprintf(head.stream,
                ", \"%s\": ", config->call_format == CALLS_LLAMA ? "parameters" : "arguments");
        rule name = grammar_add(g, (rule_info){RULE_LITERAL, .text = buffer_view(&head)});
        choices =
            grammar_add_choice(g, choices, SEQUENCE(g, name, values, grammar_literal(g, "}")));
    }
    buffer_close(&head);
    return choices;
}

/* Matches tool calls or, unless a call is required, `content`. NOTHING there stands for any
 * text. */
static rule with_calls(const reader *r, rule content) {
    grammar *g = &r->params->grammar;
    bool is_required = r->asked->tool_choice == TOOLS_REQUIRED;
    rule calls = call_rule(r);
    if (r->params->parser_config.call_format == CALLS_LLAMA) {
        rule other = grammar_add(g, (rule_info){RULE_NONE_OF, .text = strview_of("{ \n\t\r")});
        rule rest = grammar_add(g, (rule_info){RULE_UNTIL, .text = strview_of("")});
        content = content ? content : SEQUENCE(g, other, rest);
        return is_required ? calls : grammar_either(g, calls, content);
    }
    bool may_spell = r->params->parser_config.spells_calls;
    rule begin = marker_rule(r, MARK_CALL_BEGIN, may_spell);
    rule newline = grammar_literal(g, "\n");
    rule body = SEQUENCE(g, newline, calls, newline, marker_rule(r, MARK_CALL_END, true));
    bool is_single = r->asked->one_call || r->asked->named_tool;
    rule others =
        grammar_repeat(g, SEQUENCE(g, newline, begin, body), 0, is_single ? 0 : UNBOUNDED);
    rule first = is_required || content ? begin : until(r, MARK_CALL_BEGIN, may_spell, true);
    calls = SEQUENCE(g, first, body, others);
    return content && !is_required ? grammar_either(g, calls, content) : calls;
}

static rule format_rule(grammar *g, conversation *c) {
    return c->format == FORMAT_TEXT ? NOTHING
                                    : schema_compile(g, &c->schema, c->format == FORMAT_OBJECT);
}

static bool set_root(grammar *g, rule root, api_error *error) {
    g->root = root;
    if (grammar_is_full(g)) {
        return REFUSE(error, "the schema is too large");
    }
    return !error->status &&
           (!grammar_is_circular(g) ||
            REFUSE(error, "the schema has a $ref that leads back to itself with no "
                          "object or array between"));
}

bool conversation_constrain(request_params *params, conversation *c, api_error *error) {
    c->schema.error = error;
    return set_root(&params->grammar, format_rule(&params->grammar, c), error);
}

/* Looks at the end of the prompt, where a template may have written <think> to begin the reasoning
 * or </think> to turn it off. Returns whether the reply itself may still begin with <think>. */
static bool read_prompt_end(request_params *params, const served_model *s) {
    const encoded_prompt *prompt = &params->prompts[0];
    size_t count = prompt->count < TAIL_TOKENS ? prompt->count : TAIL_TOKENS;
    buffer text = {0};
    detokenize_with_markers(s->tokenizer, prompt->tokens + prompt->count - count, count, &text);
    strview tail = strview_trim_end(buffer_view(&text));
    bool is_open = strview_ends_with(tail, strview_of(THINK_BEGIN));
    bool is_closed = strview_ends_with(tail, strview_of(THINK_END));
    buffer_close(&text);
    params->parser_config.first_state = is_open ? PARSE_REASONING : PARSE_START;
    bool has_token = false;
    for (size_t i = prompt->count - count; i < prompt->count; i++) {
        has_token |= prompt->tokens[i] == s->markers.ids[MARK_THINK_BEGIN];
    }
    params->parser_config.spells_think_end =
        (is_open && !has_token) || s->markers.ids[MARK_THINK_END] == NO_MARKER_TOKEN;
    return s->thinks && !is_open && !is_closed;
}

/* Matches the rest of the reasoning. A spelled </think> ends it only if its <think> was spelled
 * too. */
static rule reasoning_rule(const reader *r, bool is_spelled) {
    grammar *g = &r->params->grammar;
    return SEQUENCE(g, until(r, MARK_THINK_END, is_spelled, false), blanks(g));
}

static bool constrain(const reader *r, bool may_think) {
    grammar *g = &r->params->grammar;
    conversation *c = r->asked;
    c->schema.error = r->request->error;
    rule root = format_rule(g, c);
    r->params->parser_config.calls_only_at_start = root != NOTHING;
    if (r->params->parser_config.call_format != CALLS_NONE &&
        (root || r->has_strict_tool || c->tool_choice == TOOLS_REQUIRED)) {
        root = with_calls(r, root);
    }
    if (root) {
        if (r->params->parser_config.first_state == PARSE_REASONING) {
            root = SEQUENCE(g, reasoning_rule(r, r->params->parser_config.spells_think_end), root);
        } else if (may_think && c->thinking != THINK_NO) {
            rule opened =
                SEQUENCE(g, marker_rule(r, MARK_THINK_BEGIN, false), reasoning_rule(r, false));
            if (token_of(r, MARK_THINK_BEGIN).is_set) {
                rule spelled =
                    SEQUENCE(g, grammar_literal(g, THINK_BEGIN), reasoning_rule(r, true));
                opened = grammar_either(g, opened, spelled);
            }
            root = SEQUENCE(g, grammar_either(g, opened, NOTHING), root);
        }
    }
    return set_root(g, root, r->request->error);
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

static bool render(const reader *r, const served_model *s, json *tools, bool inlines_tools) {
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
    bool ok = history_render(s, chat, inlines_tools, &prompt, r->request->error);
    if (ok && c->context.count > 0) {
        context_continue_chat(s, c->context, chat, &prompt);
    }
    json_object_put(chat);
    if (ok) {
        params_add_tokens(r->params, s, prompt.tokens, prompt.count);
    }
    return ok;
}

static void choose_markers(request_params *params, const served_model *s) {
    params->parser_config.tokens = s->markers;
    /* If the server describes the tools in the system message, the model sees the markers spelled
     * there, and may copy them that way. */
    params->parser_config.spells_calls =
        s->call_format == CALLS_NONE || s->markers.ids[MARK_CALL_BEGIN] == NO_MARKER_TOKEN;
    for (size_t i = 0; i < params->stop_count; i++) {
        strview stop = strview_trim_end(strview_trim_start(strview_of(params->stops[i])));
        for (marker m = 0; m < MARKS; m++) {
            params->parser_config.stops_at[m] |= strview_equals(stop, strview_of(marker_text(m)));
        }
    }
}

bool conversation_read(request_params *params, const served_model *s, conversation *c,
                       fields *request) {
    reader r = {.params = params, .asked = c, .request = request};
    json *tools = read_tools(&r);
    bool inlines = s->call_format == CALLS_NONE;
    params->parser_config.call_format = !tools    ? CALLS_NONE
                                        : inlines ? CALLS_HERMES
                                                  : s->call_format;
    params->parser_config.one_call = c->one_call;
    choose_markers(params, s);
    return !request->error->status && render(&r, s, tools, inlines) &&
           constrain(&r, read_prompt_end(params, s));
}
