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
    c->sent_tokens = c->tokens.count;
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

void put_event_start(FILE *out, const char *name) {
    fprintf(out, "event: %s\ndata: {\"type\": \"%s\"", name, name);
}

void put_event_end(FILE *out) {
    fputs("}\n\n", out);
}

static const char *error_type(api_kind api, int status) {
    if (api == API_ANTHROPIC) {
        switch (status) {
        case STATUS_UNAUTHORIZED:
            return "authentication_error";
        case STATUS_FORBIDDEN:
            return "permission_error";
        case STATUS_NOT_FOUND:
            return "not_found_error";
        case STATUS_TOO_LARGE:
            return "request_too_large";
        case STATUS_FAILED:
            return "api_error";
        case STATUS_UNAVAILABLE:
            return "overloaded_error";
        default:
            break;
        }
    }
    return status >= STATUS_FAILED     ? "server_error"
           : status == STATUS_TOO_MANY ? "rate_limit_error"
                                       : "invalid_request_error";
}

void put_api_error(FILE *out, api_kind api, const api_error *error, bool is_event) {
    if (api == API_OLLAMA) {
        fputs("{\"error\": ", out);
        json_put_text(out, strview_of(error->message));
        fputs("}\n", out);
        return;
    }
    fputs(is_event && api == API_ANTHROPIC ? "event: error\n" : "", out);
    fprintf(out, "%s{%s\"error\": {\"type\": \"%s\"", is_event ? "data: " : "",
            api == API_ANTHROPIC ? "\"type\": \"error\", " : "", error_type(api, error->status));
    put_text_member(out, "message", strview_of(error->message));
    if (api == API_OPENAI && error->code) {
        fprintf(out, ", \"param\": null, \"code\": \"%s\"", error->code);
    } else if (api == API_OPENAI) {
        fputs(", \"param\": null, \"code\": null", out);
    }
    fputs(is_event ? "}}\n\n" : "}}\n", out);
}
