#include "server/response.h"

#include "app/json_write.h"

void choice_free(choice *c) {
    output_parser_free(&c->parser);
    free(c->tokens.tokens);
    for (int i = 0; i < LOGPROB_LISTS; i++) {
        buffer_close(&c->logprobs[i]);
    }
}

void choice_mark_sent(choice *c) {
    events_clear(&c->parser.events);
    for (int i = 0; i < LOGPROB_LISTS; i++) {
        buffer_clear(&c->logprobs[i]);
    }
    c->has_begun = true;
}

size_t choice_unsent_bytes(choice *c) {
    size_t bytes = c->parser.events.bytes;
    for (int i = 0; i < LOGPROB_LISTS; i++) {
        bytes += buffer_view(&c->logprobs[i]).length;
    }
    return bytes;
}

FILE *choice_next_logprob(choice *c, int list) {
    buffer *items = &c->logprobs[list];
    buffer_add(items, strview_of(buffer_view(items).length > 0 ? ", " : ""));
    return buffer_stream(items);
}

void put_token(FILE *out, strview bytes) {
    if (utf8_is_valid(bytes)) {
        json_put_text(out, bytes);
        return;
    }
    fputs("\"bytes:", out);
    for (size_t i = 0; i < bytes.length; i++) {
        fprintf(out, "\\\\x%02x", (unsigned char)bytes.at[i]);
    }
    fputc('"', out);
}

/* Leaves the object open. */
static void put_logprob(FILE *out, const served_model *s, int32_t token, float logprob) {
    strview bytes = token_bytes(s->tokenizer, token);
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

void choice_add_logprobs(choice *c, const served_model *s, const token_logprobs *entry) {
    FILE *out = choice_next_logprob(c, 0);
    put_logprob(out, s, entry->token, entry->logprob);
    fputs(", \"top_logprobs\": [", out);
    for (int32_t i = 0; i < entry->top_count; i++) {
        fputs(i ? ", " : "", out);
        put_logprob(out, s, entry->top_tokens[i], entry->top_logprobs[i]);
        fputc('}', out);
    }
    fputs("]}", out);
}

void put_text_member(FILE *out, const char *key, strview text) {
    fprintf(out, ", \"%s\": ", key);
    json_put_text(out, text);
}

void put_list_member(FILE *out, const char *key, buffer *items) {
    strview text = buffer_view(items);
    fprintf(out, ", \"%s\": [", key);
    fwrite(text.at, 1, text.length, out);
    fputc(']', out);
}

void put_api_error(FILE *out, api_kind shape, const api_error *error) {
    fputs(shape == API_OLLAMA ? "{\"error\": " : "{\"error\": {\"message\": ", out);
    json_put_text(out, strview_of(error->message));
    if (shape == API_OPENAI) {
        const char *type = error->status >= STATUS_FAILED     ? "server_error"
                           : error->status == STATUS_TOO_MANY ? "rate_limit_error"
                                                              : "invalid_request_error";
        fprintf(out, ", \"type\": \"%s\", \"param\": null, \"code\": ", type);
        if (error->code) {
            json_put_text(out, strview_of(error->code));
        }
        fputs(error->code ? "}" : "null}", out);
    }
    fputc('}', out);
}
