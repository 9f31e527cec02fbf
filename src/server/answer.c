#include "server/answer.h"

#include "app/json.h"
#include "app/utf8.h"

void choice_free(choice *c) {
    split_free(&c->split);
    free(c->tokens.tokens);
    for (int i = 0; i < SCORE_LISTS; i++) {
        buffer_close(&c->scores[i]);
    }
}

void choice_mark_sent(choice *c) {
    text_clear(&c->split.content);
    text_clear(&c->split.reasoning);
    for (int i = 0; i < SCORE_LISTS; i++) {
        text_clear(&c->scores[i]);
    }
    c->sent_calls = c->split.call_count;
    c->has_begun = true;
}

size_t choice_unsent_bytes(choice *c) {
    size_t bytes = text_view(&c->split.content).length + text_view(&c->split.reasoning).length;
    for (int i = 0; i < SCORE_LISTS; i++) {
        bytes += text_view(&c->scores[i]).length;
    }
    return bytes;
}

FILE *choice_next_score(choice *c, int list) {
    buffer *items = &c->scores[list];
    text_add(items, slice_of(text_view(items).length > 0 ? ", " : ""));
    return text_stream(items);
}

void put_token(FILE *out, slice bytes) {
    if (utf8_is_valid(bytes)) {
        put_text(out, bytes);
        return;
    }
    fputs("\"bytes:", out);
    for (size_t i = 0; i < bytes.length; i++) {
        fprintf(out, "\\\\x%02x", (unsigned char)bytes.at[i]);
    }
    fputc('"', out);
}

/* Leaves the object open. */
static void put_score(FILE *out, const service *s, int32_t token, float logprob) {
    slice bytes = token_bytes(s->tokenizer, token);
    fputs("{\"token\": ", out);
    put_token(out, bytes);
    fputs(", \"logprob\": ", out);
    json_put_number(out, logprob);
    fputs(", \"bytes\": [", out);
    for (size_t i = 0; i < bytes.length; i++) {
        fprintf(out, "%s%d", i ? ", " : "", (unsigned char)bytes.at[i]);
    }
    fputc(']', out);
}

void choice_add_score(choice *c, const service *s, const token_score *score) {
    FILE *out = choice_next_score(c, 0);
    put_score(out, s, score->token, score->logprob);
    fputs(", \"top_logprobs\": [", out);
    for (int32_t i = 0; i < score->top_count; i++) {
        fputs(i ? ", " : "", out);
        put_score(out, s, score->top_tokens[i], score->top_logprobs[i]);
        fputc('}', out);
    }
    fputs("]}", out);
}

void put_text_member(FILE *out, const char *key, slice text) {
    fprintf(out, ", \"%s\": ", key);
    put_text(out, text);
}

void put_list_member(FILE *out, const char *key, buffer *items) {
    slice text = text_view(items);
    fprintf(out, ", \"%s\": [", key);
    fwrite(text.at, 1, text.length, out);
    fputc(']', out);
}

void put_problem(FILE *out, api shape, const problem *p) {
    fputs(shape == API_OLLAMA ? "{\"error\": " : "{\"error\": {\"message\": ", out);
    put_text(out, slice_of(p->message));
    if (shape == API_OPENAI) {
        const char *type = p->status >= STATUS_FAILED     ? "server_error"
                           : p->status == STATUS_TOO_MANY ? "rate_limit_error"
                                                          : "invalid_request_error";
        fprintf(out, ", \"type\": \"%s\", \"param\": null, \"code\": ", type);
        if (p->code) {
            put_text(out, slice_of(p->code));
        }
        fputs(p->code ? "}" : "null}", out);
    }
    fputc('}', out);
}
