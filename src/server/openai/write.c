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
    if (events_have(q, FATA_EVENT_REASONING)) {
        events_put_text(member(out, &has_one, "\"reasoning_content\": "), q, FATA_EVENT_REASONING);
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
    return resp->params.parser_config.first_state == PARSE_ONLY_CONTENT ? &completion_shape
                                                                        : &chat_shape;
}

static const char *finish_reason(const choice *c) {
    if (!c->has_ended) {
        return "null";
    }
    return c->hit_token_limit            ? "\"length\""
           : c->parser.events.good_calls ? "\"tool_calls\""
                                         : "\"stop\"";
}

static void put_response(FILE *out, const response *resp, choice *choices, int count,
                         bool has_usage) {
    const shape *form = shape_of(resp);
    fprintf(out, "%s{\"id\": \"%s-%s\", \"object\": \"%s\", \"created\": %" PRId64,
            resp->params.streams ? "data: " : "", form->id_prefix, resp->id,
            resp->params.streams ? form->chunk : form->whole, resp->created);
    put_text_member(out, "model", strview_of(resp->served->name));
    fputs(", \"choices\": [", out);
    for (int i = 0; i < count; i++) {
        fprintf(out, "%s{\"index\": %d, ", i ? ", " : "", choices[i].index);
        form->put_choice(out, resp, &choices[i]);
        fprintf(out, ", \"finish_reason\": %s}", finish_reason(&choices[i]));
    }
    fputc(']', out);
    if (has_usage) {
        fprintf(out,
                ", \"usage\": {\"prompt_tokens\": %" PRId64 ", \"completion_tokens\": %" PRId64
                ", \"total_tokens\": %" PRId64
                ", \"prompt_tokens_details\": {\"cached_tokens\": %" PRId64 "}}",
                resp->prompt_tokens, resp->reply_tokens, resp->prompt_tokens + resp->reply_tokens,
                resp->cached_tokens);
    }
    fputs(resp->params.streams ? "}\n\n" : "}\n", out);
}

static void put_delta(FILE *out, response *resp, choice *c) {
    put_response(out, resp, c, 1, false);
}

static void put_stream_end(FILE *out, response *resp) {
    if (resp->params.includes_usage) {
        put_response(out, resp, NULL, 0, true);
    }
    fputs("data: [DONE]\n\n", out);
}

static void put_body(FILE *out, response *resp) {
    put_response(out, resp, resp->choices, resp->choice_count, true);
}

const endpoint openai_chat = {openai_read_chat, choice_add_logprobs, put_delta, put_stream_end,
                              put_body};
const endpoint openai_completion = {openai_read_completion, add_completion_logprobs, put_delta,
                                    put_stream_end, put_body};

void openai_put_model(FILE *out, const served_model *s) {
    fprintf(out,
            "{\"object\": \"model\", \"created\": %" PRId64
            ", \"owned_by\": \"fata\", \"max_model_len\": %d",
            s->created, fata_info(s->model)->context);
    put_text_member(out, "id", strview_of(s->name));
    fputc('}', out);
}

void openai_put_models(FILE *out, const served_model *s) {
    fputs("{\"object\": \"list\", \"data\": [", out);
    openai_put_model(out, s);
    fputs("]}", out);
}
