/* Writes the responses of Anthropic's API. */
#include <inttypes.h>

#include "app/json_write.h"
#include "app/raw_json.h"
#include "server/anthropic/anthropic.h"
#include "server/blocks.h"

/* Clients drop or misread thinking that has no signature. Nothing checks this one. */
#define SIGNATURE "\"signature\": \"unsigned\""

static void put_block(FILE *out, block *b) {
    strview text = buffer_view(&b->text);
    if (b->kind == FATA_EVENT_CALL) {
        fprintf(out, "{\"type\": \"tool_use\", \"id\": \"toolu_%s\"", b->id);
        put_text_member(out, "name", strview_of(b->name));
        fprintf(out, ", \"input\": %s", text.length > 0 ? text.at : "{}");
    } else if (b->kind == FATA_EVENT_REASONING) {
        fprintf(out, "{\"type\": \"thinking\", %s",
                b->has_ended ? SIGNATURE : "\"signature\": \"\"");
        put_text_member(out, "thinking", text);
    } else {
        fputs("{\"type\": \"text\"", out);
        put_text_member(out, "text", text);
    }
    fputc('}', out);
}

static void put_block_event(FILE *out, const char *name, const block *b) {
    put_event_start(out, name);
    fprintf(out, ", \"index\": %d", b->index);
}

static void start_block(FILE *out, response *resp, block *b) {
    (void)resp;
    put_block_event(out, "content_block_start", b);
    fputs(", \"content_block\": ", out);
    put_block(out, b);
    put_event_end(out);
}

static void add_to_block(FILE *out, response *resp, block *b, strview text) {
    static const char *const starts[] = {
        [FATA_EVENT_REASONING] = "\"thinking_delta\", \"thinking\"",
        [FATA_EVENT_CONTENT] = "\"text_delta\", \"text\"",
        [FATA_EVENT_CALL] = "\"input_json_delta\", \"partial_json\"",
    };
    (void)resp;
    put_block_event(out, "content_block_delta", b);
    fprintf(out, ", \"delta\": {\"type\": %s: ", starts[b->kind]);
    json_put_text(out, text);
    fputc('}', out);
    put_event_end(out);
}

/* Anthropic's SDKs parse as much of a call's input as there is, so their users would run a broken
 * call with some of its arguments. */
static void void_input(FILE *out, response *resp, block *b) {
    buffer sequel = {0};
    raw_json_void_members(buffer_view(&b->text), "INVALID_JSON", &sequel);
    add_to_block(out, resp, b, buffer_view(&sequel));
    buffer_close(&sequel);
}

static void end_block(FILE *out, response *resp, block *b) {
    if (b->kind == FATA_EVENT_CALL && b->is_cut) {
        void_input(out, resp, b);
    }
    if (b->kind == FATA_EVENT_REASONING) {
        put_block_event(out, "content_block_delta", b);
        fputs(", \"delta\": {\"type\": \"signature_delta\", " SIGNATURE "}", out);
        put_event_end(out);
    }
    put_block_event(out, "content_block_stop", b);
    put_event_end(out);
}

static void put_stop(FILE *out, const choice *c) {
    const char *reason = !c->has_ended                 ? "null"
                         : c->hit_token_limit          ? "\"max_tokens\""
                         : c->parser.events.good_calls ? "\"tool_use\""
                         : c->matched_stop             ? "\"stop_sequence\""
                                                       : "\"end_turn\"";
    fprintf(out, "\"stop_reason\": %s", reason);
    if (c->matched_stop && !c->parser.events.good_calls) {
        put_text_member(out, "stop_sequence", strview_of(c->matched_stop));
    } else {
        fputs(", \"stop_sequence\": null", out);
    }
}

/* `input_tokens` leaves out the cached ones, whose number is known only at the end. */
static void put_usage(FILE *out, const response *resp) {
    fprintf(out,
            ", \"usage\": {\"input_tokens\": %" PRId64 ", \"cache_read_input_tokens\": %" PRId64
            ", \"cache_creation_input_tokens\": 0, \"output_tokens\": %" PRId64 "}",
            (int64_t)resp->params.prompts[0].count - resp->cached_tokens, resp->cached_tokens,
            resp->reply_tokens);
}

static void put_message(FILE *out, response *resp) {
    const block_list *blocks = resp->params.state;
    fprintf(out, "{\"id\": \"msg_%s\", \"type\": \"message\", \"role\": \"assistant\"", resp->id);
    put_text_member(out, "model", strview_of(resp->served->name));
    fputs(", \"content\": [", out);
    for (block *b = blocks->first; b; b = b->next) {
        put_block(out, b);
        fputs(b->next ? ", " : "", out);
    }
    fputs("], ", out);
    put_stop(out, resp->choices);
    put_usage(out, resp);
    fputc('}', out);
}

static void put_stream_start(FILE *out, response *resp) {
    put_event_start(out, "message_start");
    fputs(", \"message\": ", out);
    put_message(out, resp);
    put_event_end(out);
}

static void put_delta(FILE *out, response *resp, choice *c) {
    static const block_writer writer = {start_block, add_to_block, end_block};
    (void)c;
    blocks_take(resp->params.state, resp, &writer, out);
}

static void put_stream_end(FILE *out, response *resp) {
    put_event_start(out, "message_delta");
    fputs(", \"delta\": {", out);
    put_stop(out, resp->choices);
    fputc('}', out);
    put_usage(out, resp);
    put_event_end(out);
    put_event_start(out, "message_stop");
    put_event_end(out);
}

static void put_body(FILE *out, response *resp) {
    blocks_take(resp->params.state, resp, NULL, NULL);
    put_message(out, resp);
    fputc('\n', out);
}

static void put_count(FILE *out, response *resp) {
    fprintf(out, "{\"input_tokens\": %zu}\n", resp->params.prompts[0].count);
}

const endpoint anthropic_messages = {.read = anthropic_read,
                                     .put_stream_start = put_stream_start,
                                     .put_delta = put_delta,
                                     .put_stream_end = put_stream_end,
                                     .put_body = put_body};
const endpoint anthropic_count = {.read = anthropic_read, .put_body = put_count};
