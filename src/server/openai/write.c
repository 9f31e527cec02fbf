/* Writes the responses of OpenAI's API. */
#include <inttypes.h>

#include "app/json.h"
#include "app/utf8.h"
#include "server/openai/openai.h"

/* The lists of a completion's scores. */
enum { TOKENS, LOGPROBS, TOPS, OFFSETS };

typedef struct {
    const char *id_prefix, *whole, *piece;
    void (*put_choice)(FILE *out, const answer *a, choice *c);
} shape;

static void put_calls(FILE *out, const choice *c, bool streams) {
    for (int i = c->sent_calls; i < c->split.call_count; i++) {
        const tool_call *call = &c->split.calls[i];
        fputs(i == c->sent_calls ? "\"tool_calls\": [{" : ", {", out);
        if (streams) {
            fprintf(out, "\"index\": %d, ", i);
        }
        fprintf(out,
                "\"id\": \"call_%s\", \"type\": \"function\", \"function\": {\"name\": ", call->id);
        put_text(out, slice_of(call->name));
        put_text_member(out, "arguments", slice_of(call->arguments));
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

static void put_chat_choice(FILE *out, const answer *a, choice *c) {
    bool streams = a->order.streams;
    bool has_calls = c->split.call_count > c->sent_calls;
    slice content = text_view(&c->split.content);
    slice reasoning = text_view(&c->split.reasoning);
    bool has_one = false;
    fputs(streams ? "\"delta\": {" : "\"message\": {", out);
    if (!c->has_begun) {
        member(out, &has_one, "\"role\": \"assistant\"");
    }
    if (content.length > 0 || (!c->has_begun && !has_calls)) {
        put_text(member(out, &has_one, "\"content\": "), content);
    } else if (!streams) {
        member(out, &has_one, "\"content\": null");
    }
    if (reasoning.length > 0) {
        put_text(member(out, &has_one, "\"reasoning_content\": "), reasoning);
    }
    if (has_calls) {
        put_calls(member(out, &has_one, ""), c, streams);
    }
    if (a->order.top_scores == NO_SCORES) {
        fputs("}, \"logprobs\": null", out);
    } else {
        fputs("}, \"logprobs\": {\"refusal\": null", out);
        put_list_member(out, "content", &c->scores[0]);
        fputc('}', out);
    }
}

static void put_completion_choice(FILE *out, const answer *a, choice *c) {
    fputs("\"text\": ", out);
    put_text(out, text_view(&c->split.content));
    if (a->order.top_scores == NO_SCORES) {
        fputs(", \"logprobs\": null", out);
        return;
    }
    slice tokens = text_view(&c->scores[TOKENS]);
    fprintf(out, ", \"logprobs\": {\"tokens\": [%.*s]", (int)tokens.length, tokens.at);
    put_list_member(out, "token_logprobs", &c->scores[LOGPROBS]);
    put_list_member(out, "top_logprobs", &c->scores[TOPS]);
    put_list_member(out, "text_offset", &c->scores[OFFSETS]);
    fputc('}', out);
}

/* Keys must differ, so a token goes by its id where its text is empty or is a likelier one's. */
static void put_top(FILE *out, const service *s, const token_score *score, int32_t place) {
    bool is_listed = place < score->top_count;
    int32_t token = is_listed ? score->top_tokens[place] : score->token;
    slice bytes = token_bytes(s->tokenizer, token);
    bool is_taken = bytes.length == 0;
    for (int32_t i = 0; i < place; i++) {
        slice other = token_bytes(s->tokenizer, score->top_tokens[i]);
        is_taken |= slice_equals(other, bytes);
    }
    fputs(place ? ", " : "{", out);
    if (is_taken) {
        fprintf(out, "\"token_id:%d\"", token);
    } else {
        put_token(out, bytes);
    }
    fputs(": ", out);
    json_put_number(out, is_listed ? score->top_logprobs[place] : score->logprob);
}

static void add_completion_score(choice *c, const service *s, const token_score *score) {
    slice bytes = token_bytes(s->tokenizer, score->token);
    put_token(choice_next_score(c, TOKENS), bytes);
    json_put_number(choice_next_score(c, LOGPROBS), score->logprob);
    if (c->prompt->offsets && (size_t)score->position <= c->prompt->count) {
        c->scored_characters = c->prompt->offsets[score->position];
    }
    fprintf(choice_next_score(c, OFFSETS), "%zu", c->scored_characters);
    c->scored_characters += utf8_count(bytes);
    FILE *out = choice_next_score(c, TOPS);
    if (score->position == 0) {
        fputs("null", out);
        return;
    }
    bool is_listed = false;
    for (int32_t i = 0; i < score->top_count; i++) {
        put_top(out, s, score, i);
        is_listed |= score->top_tokens[i] == score->token;
    }
    if (!is_listed) {
        put_top(out, s, score, score->top_count);
    }
    fputc('}', out);
}

static const shape chat_shape = {"chatcmpl", "chat.completion", "chat.completion.chunk",
                                 put_chat_choice};
static const shape completion_shape = {"cmpl", "text_completion", "text_completion",
                                       put_completion_choice};

/* Only a chat's text is split. */
static const shape *shape_of(const answer *a) {
    return a->order.split.first_state == SPLIT_PLAIN ? &completion_shape : &chat_shape;
}

static const char *finish_reason(const choice *c) {
    if (!c->has_ended) {
        return "null";
    }
    return c->was_cut ? "\"length\"" : c->split.call_count ? "\"tool_calls\"" : "\"stop\"";
}

static void put_response(FILE *out, const answer *a, choice *choices, int count, bool has_usage) {
    const shape *form = shape_of(a);
    fprintf(out, "%s{\"id\": \"%s-%s\", \"object\": \"%s\", \"created\": %" PRId64,
            a->order.streams ? "data: " : "", form->id_prefix, a->id,
            a->order.streams ? form->piece : form->whole, a->created);
    put_text_member(out, "model", slice_of(a->service->name));
    fputs(", \"choices\": [", out);
    for (int i = 0; i < count; i++) {
        fprintf(out, "%s{\"index\": %d, ", i ? ", " : "", choices[i].index);
        form->put_choice(out, a, &choices[i]);
        fprintf(out, ", \"finish_reason\": %s}", finish_reason(&choices[i]));
    }
    fputc(']', out);
    if (has_usage) {
        fprintf(out,
                ", \"usage\": {\"prompt_tokens\": %" PRId64 ", \"completion_tokens\": %" PRId64
                ", \"total_tokens\": %" PRId64
                ", \"prompt_tokens_details\": {\"cached_tokens\": %" PRId64 "}}",
                a->prompt_tokens, a->reply_tokens, a->prompt_tokens + a->reply_tokens,
                a->cached_tokens);
    }
    fputs(a->order.streams ? "}\n\n" : "}\n", out);
}

static void put_piece(FILE *out, answer *a, choice *c) {
    put_response(out, a, c, 1, false);
}

static void put_tail(FILE *out, answer *a) {
    if (a->order.reports_usage) {
        put_response(out, a, NULL, 0, true);
    }
    fputs("data: [DONE]\n\n", out);
}

static void put_whole(FILE *out, answer *a) {
    put_response(out, a, a->choices, a->choice_count, true);
}

const endpoint openai_chat = {openai_read_chat, choice_add_score, put_piece, put_tail, put_whole};
const endpoint openai_completion = {openai_read_completion, add_completion_score, put_piece,
                                    put_tail, put_whole};

void openai_put_model(FILE *out, const service *s) {
    fprintf(out,
            "{\"object\": \"model\", \"created\": %" PRId64
            ", \"owned_by\": \"fata\", \"max_model_len\": %d",
            s->created, fata_info(s->model)->context);
    put_text_member(out, "id", slice_of(s->name));
    fputc('}', out);
}

void openai_put_models(FILE *out, const service *s) {
    fputs("{\"object\": \"list\", \"data\": [", out);
    openai_put_model(out, s);
    fputs("]}", out);
}
