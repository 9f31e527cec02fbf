/* Writes the responses of OpenAI's API. */
#include <inttypes.h>

#include "app/json_write.h"
#include "server/openai/openai.h"

/* The indices of /v1/completions's four lists in `choice.logprobs`. */
enum { TOKENS, LOGPROBS, TOPS, OFFSETS };

/* What differs between chat completions and text completions. `whole` and `chunk` are the `object`
 * of a response and of a streamed chunk. */
typedef struct {
    const char *id_prefix, *whole, *chunk;
    void (*put_choice)(FILE *out, const response *resp, choice *c);
} shape;

/* A call's first entry has its id and its name. In a stream, later ones add to its arguments. */
static void put_calls(FILE *out, const event_queue *q, bool streams) {
    const char *before = "\"tool_calls\": [{";
    for (int i = 0; i < q->count; i++) {
        const reply_event *e = &q->at[i];
        bool begins = e->kind == FATA_EVENT_CALL;
        if (!begins && e->kind != FATA_EVENT_ARGUMENTS) {
            continue;
        }
        fputs(before, out);
        before = ", {";
        if (streams) {
            fprintf(out, "\"index\": %d, ", e->call);
        }
        if (begins) {
            fprintf(out, "\"id\": \"call_%s\", \"type\": \"function\", \"function\": {\"name\": ",
                    e->id);
            json_put_text(out, e->text);
            bool has_piece = i + 1 < q->count && e[1].kind == FATA_EVENT_ARGUMENTS;
            put_text_member(out, "arguments", has_piece ? q->at[++i].text : strview_of(""));
        } else {
            fputs("\"function\": {\"arguments\": ", out);
            json_put_text(out, e->text);
        }
        fputs("}}", out);
    }
    fputc(']', out);
}

/* Begins a member of an object that may have none yet. */
static FILE *member(FILE *out, bool *has_one, const char *start) {
    fprintf(out, "%s%s", *has_one ? ", " : "", start);
    *has_one = true;
    return out;
}

static void put_chat_choice(FILE *out, const response *resp, choice *c) {
    bool streams = resp->params.streams;
    const event_queue *q = &c->parser.events;
    bool has_calls = events_have(q, FATA_EVENT_CALL) || events_have(q, FATA_EVENT_ARGUMENTS);
    bool has_one = false;
    fputs(streams ? "\"delta\": {" : "\"message\": {", out);
    if (!c->has_begun) {
        member(out, &has_one, "\"role\": \"assistant\"");
    }
    if (events_have(q, FATA_EVENT_CONTENT) || (!c->has_begun && !has_calls)) {
        events_put_text(member(out, &has_one, "\"content\": "), q, FATA_EVENT_CONTENT);
    } else if (!streams) {
        member(out, &has_one, "\"content\": null");
    }
    /* Some clients read DeepSeek's name for it, and others vLLM's. */
    if (events_have(q, FATA_EVENT_REASONING) && !resp->params.hides_reasoning) {
        events_put_text(member(out, &has_one, "\"reasoning_content\": "), q, FATA_EVENT_REASONING);
        events_put_text(member(out, &has_one, "\"reasoning\": "), q, FATA_EVENT_REASONING);
    }
    if (has_calls) {
        put_calls(member(out, &has_one, ""), q, streams);
    }
    if (resp->params.top_logprobs == NO_LOGPROBS) {
        fputs("}, \"logprobs\": null", out);
    } else {
        fputs("}, \"logprobs\": {\"refusal\": null", out);
        put_list_member(out, "content", &c->logprobs[0]);
        fputc('}', out);
    }
}

static void put_completion_choice(FILE *out, const response *resp, choice *c) {
    fputs("\"text\": ", out);
    events_put_text(out, &c->parser.events, FATA_EVENT_CONTENT);
    if (resp->params.top_logprobs == NO_LOGPROBS) {
        fputs(", \"logprobs\": null", out);
        return;
    }
    strview tokens = buffer_view(&c->logprobs[TOKENS]);
    fprintf(out, ", \"logprobs\": {\"tokens\": [%.*s]", (int)tokens.length, tokens.at);
    put_list_member(out, "token_logprobs", &c->logprobs[LOGPROBS]);
    put_list_member(out, "top_logprobs", &c->logprobs[TOPS]);
    put_list_member(out, "text_offset", &c->logprobs[OFFSETS]);
    fputc('}', out);
}

/* Writes one entry of a top_logprobs object. Its keys must be unique, so a token whose text is
 * empty or equals a likelier token's is written as "token_id:N". */
static void put_top(FILE *out, const served_model *s, const token_logprobs *entry, int32_t index) {
    bool is_listed = index < entry->top_count;
    int32_t token = is_listed ? entry->top_tokens[index] : entry->token;
    strview bytes = token_bytes(s->tokenizer, token);
    bool is_taken = bytes.length == 0;
    for (int32_t i = 0; i < index; i++) {
        strview other = token_bytes(s->tokenizer, entry->top_tokens[i]);
        is_taken |= strview_equals(other, bytes);
    }
    fputs(index ? ", " : "{", out);
    if (is_taken) {
        fprintf(out, "\"token_id:%d\"", token);
    } else {
        put_token(out, bytes);
    }
    fputs(": ", out);
    json_put_number(out, is_listed ? entry->top_logprobs[index] : entry->logprob);
}

static void add_completion_logprobs(choice *c, const served_model *s, const token_logprobs *entry) {
    strview bytes = token_bytes(s->tokenizer, entry->token);
    put_token(choice_next_logprob(c, TOKENS), bytes);
    json_put_number(choice_next_logprob(c, LOGPROBS), entry->logprob);
    if (c->prompt->offsets && (size_t)entry->position <= c->prompt->count) {
        c->text_offset = c->prompt->offsets[entry->position];
    }
    fprintf(choice_next_logprob(c, OFFSETS), "%zu", c->text_offset);
    c->text_offset += utf8_count(bytes);
    FILE *out = choice_next_logprob(c, TOPS);
    if (entry->position == 0) {
        fputs("null", out);
        return;
    }
    bool is_listed = false;
    for (int32_t i = 0; i < entry->top_count; i++) {
        put_top(out, s, entry, i);
        is_listed |= entry->top_tokens[i] == entry->token;
    }
    if (!is_listed) {
        put_top(out, s, entry, entry->top_count);
    }
    fputc('}', out);
}

static const shape chat_shape = {"chatcmpl", "chat.completion", "chat.completion.chunk",
                                 put_chat_choice};
static const shape completion_shape = {"cmpl", "text_completion", "text_completion",
                                       put_completion_choice};

/* Only a chat's reply is parsed for reasoning and calls, which tells the two endpoints apart. */
static const shape *shape_of(const response *resp) {
    return !resp->params.parser_config.reader ? &completion_shape : &chat_shape;
}

static const char *finish_reason(const choice *c) {
    if (!c->has_ended) {
        return "null";
    }
    return c->hit_token_limit            ? "\"length\""
           : c->parser.events.good_calls ? "\"tool_calls\""
                                         : "\"stop\"";
}

/* vLLM's `stop_reason`: the request's own stop string or stop token, if one ended the reply. */
static void put_stop_reason(FILE *out, const request_params *params, const choice *c) {
    if (c->matched_stop) {
        put_text_member(out, "stop_reason", strview_of(c->matched_stop));
        return;
    }
    for (size_t i = 0; i < params->stop_tokens.count && c->has_ended && c->token_count > 0; i++) {
        if (params->stop_tokens.tokens[i] == c->last_token) {
            fprintf(out, ", \"stop_reason\": %d", c->last_token);
            return;
        }
    }
}

static void put_prompt_ids(FILE *out, const response *resp, const choice *c) {
    if (resp->params.returns_tokens && !c->has_begun) {
        fputs(", \"prompt_token_ids\": ", out);
        json_put_ids(out, c->prompt->tokens, c->prompt->count);
    }
}

static void put_choice(FILE *out, const response *resp, choice *c) {
    fprintf(out, "{\"index\": %d, ", c->index);
    shape_of(resp)->put_choice(out, resp, c);
    if (shape_of(resp) == &completion_shape) {
        put_prompt_ids(out, resp, c);
    }
    if (resp->params.returns_tokens) {
        fputs(", \"token_ids\": ", out);
        size_t count = c->tokens.count - c->sent_tokens;
        json_put_ids(out, count ? c->tokens.tokens + c->sent_tokens : NULL, count);
    }
    put_stop_reason(out, &resp->params, c);
    fprintf(out, ", \"finish_reason\": %s}", finish_reason(c));
}

/* Leaves the object open. */
static void put_usage(FILE *out, int64_t prompt_tokens, int64_t reply_tokens) {
    fprintf(out,
            ", \"usage\": {\"prompt_tokens\": %" PRId64 ", \"completion_tokens\": %" PRId64
            ", \"total_tokens\": %" PRId64,
            prompt_tokens, reply_tokens, prompt_tokens + reply_tokens);
}

static void put_total_usage(FILE *out, const response *resp) {
    put_usage(out, resp->prompt_tokens, resp->reply_tokens);
    fprintf(out,
            ", \"prompt_tokens_details\": {\"cached_tokens\": %" PRId64
            "}, \"completion_tokens_details\": {\"reasoning_tokens\": %" PRId64 "}}",
            resp->cached_tokens, resp->reasoning_tokens);
}

/* Leaves the object open. */
static void put_response(FILE *out, const response *resp, choice *choices, int count) {
    const shape *form = shape_of(resp);
    fprintf(out, "%s{\"id\": \"%s-%s\", \"object\": \"%s\", \"created\": %" PRId64,
            resp->params.streams ? "data: " : "", form->id_prefix, resp->id,
            resp->params.streams ? form->chunk : form->whole, resp->created);
    put_text_member(out, "model", strview_of(resp->served->name));
    if (form == &chat_shape && count > 0) {
        put_prompt_ids(out, resp, choices);
    }
    fputs(", \"choices\": [", out);
    for (int i = 0; i < count; i++) {
        fputs(i ? ", " : "", out);
        put_choice(out, resp, &choices[i]);
    }
    fputc(']', out);
}

/* As in vLLM, the usage in a delta is that of its own choice. */
static void put_delta(FILE *out, response *resp, choice *c) {
    put_response(out, resp, c, 1);
    if (resp->params.repeats_usage) {
        put_usage(out, (int64_t)c->prompt->count, c->token_count);
        fputc('}', out);
    }
    put_event_end(out);
}

static void put_stream_end(FILE *out, response *resp) {
    if (resp->params.includes_usage) {
        put_response(out, resp, NULL, 0);
        put_total_usage(out, resp);
        put_event_end(out);
    }
    fputs("data: [DONE]\n\n", out);
}

static void put_body(FILE *out, response *resp) {
    put_response(out, resp, resp->choices, resp->choice_count);
    put_total_usage(out, resp);
    fputs("}\n", out);
}

const endpoint openai_chat = {openai_read_chat, choice_add_logprobs, put_delta, put_stream_end,
                              .put_body = put_body};
const endpoint openai_completion = {openai_read_completion, add_completion_logprobs, put_delta,
                                    put_stream_end, .put_body = put_body};

/* Anthropic's clients ask the same path, so their keys are there too. */
void openai_put_model(FILE *out, const served_model *s) {
    fprintf(out,
            "{\"object\": \"model\", \"created\": %" PRId64
            ", \"owned_by\": \"fata\", \"max_model_len\": %d",
            s->created, fata_info(s->model)->context);
    put_text_member(out, "id", strview_of(s->name));
    put_text_member(out, "display_name", strview_of(s->name));
    fputs(", \"type\": \"model\", \"lifecycle\": \"active\", \"created_at\": \"", out);
    put_date(out, s->created);
    fputc('"', out);
    fputc('}', out);
}

void openai_put_models(FILE *out, const served_model *s) {
    fputs("{\"object\": \"list\", \"has_more\": false, \"data\": [", out);
    openai_put_model(out, s);
    fputs("]}", out);
}
