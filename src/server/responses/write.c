/* Writes the responses of the Responses API. */
#include <inttypes.h>

#include "app/json_write.h"
#include "server/responses/responses.h"

/* What differs between the kinds of item. */
typedef struct {
    const char *type, *id_prefix;
    const char *delta_event, *done_event;
    const char *text_key;  /* The key of the whole text. */
    const char *part;      /* The start of the item's one content part, or NULL for a call. */
    const char *in_events; /* What the two events also have. */
} item_form;

static const item_form reasoning_form = {"reasoning",
                                         "rs",
                                         "response.reasoning_text.delta",
                                         "response.reasoning_text.done",
                                         "text",
                                         "{\"type\": \"reasoning_text\"",
                                         ", \"content_index\": 0"};
static const item_form message_form = {
    "message",
    "msg",
    "response.output_text.delta",
    "response.output_text.done",
    "text",
    "{\"type\": \"output_text\", \"annotations\": [], \"logprobs\": []",
    ", \"content_index\": 0, \"logprobs\": []"};
static const item_form function_form = {"function_call",
                                        "fc",
                                        "response.function_call_arguments.delta",
                                        "response.function_call_arguments.done",
                                        "arguments",
                                        .in_events = ""};
static const item_form custom_form = {"custom_tool_call",
                                      "ctc",
                                      "response.custom_tool_call_input.delta",
                                      "response.custom_tool_call_input.done",
                                      "input",
                                      .in_events = ""};

static responses_state *state_of(const response *resp) {
    return resp->params.state;
}

static json *tool_of(const response *resp, const block *b) {
    return member_of(state_of(resp)->tools, b->name);
}

static const item_form *form_of(const response *resp, const block *b) {
    if (b->kind != FATA_EVENT_CALL) {
        return b->kind == FATA_EVENT_REASONING ? &reasoning_form : &message_form;
    }
    return string_is(member_of(tool_of(resp, b), "type"), "custom") ? &custom_form : &function_form;
}

static void put_item_id(FILE *out, const char *key, const response *resp, const block *b) {
    fprintf(out, ", \"%s\": \"%s_%s_%d\"", key, form_of(resp, b)->id_prefix, resp->id, b->index);
}

/* A custom tool's input is the one argument of its function, or else all that the model wrote. */
static void put_text(FILE *out, const char *key, const response *resp, block *b) {
    strview text = buffer_view(&b->text);
    json *arguments =
        form_of(resp, b) == &custom_form ? document_parse(text, "", &(api_error){0}) : NULL;
    json *input = member_of(arguments, CUSTOM_INPUT);
    put_text_member(out, key,
                    json_object_is_type(input, json_type_string) ? string_of(input) : text);
    json_object_put(arguments);
}

static void put_part(FILE *out, const response *resp, block *b) {
    fputs(form_of(resp, b)->part, out);
    put_text(out, "text", resp, b);
    fputc('}', out);
}

static void put_tool_name(FILE *out, const response *resp, const block *b) {
    json *tool = tool_of(resp, b);
    put_text_member(out, "name", tool ? string_of(member_of(tool, "name")) : strview_of(b->name));
    if (member_of(tool, "namespace")) {
        put_text_member(out, "namespace", string_of(member_of(tool, "namespace")));
    }
}

static void put_item(FILE *out, const response *resp, block *b) {
    const item_form *form = form_of(resp, b);
    const char *status = !b->has_ended ? "in_progress" : b->is_cut ? "incomplete" : "completed";
    fprintf(out, "{\"type\": \"%s\", \"status\": \"%s\"", form->type, status);
    put_item_id(out, "id", resp, b);
    if (form->part) {
        fputs(form == &message_form ? ", \"role\": \"assistant\"" : ", \"summary\": []", out);
        fputs(", \"content\": [", out);
        if (b->has_ended) {
            put_part(out, resp, b);
        }
        fputc(']', out);
    } else {
        fprintf(out, ", \"call_id\": \"call_%s\"", b->id);
        put_tool_name(out, resp, b);
        put_text(out, form->text_key, resp, b);
    }
    fputc('}', out);
}

static void put_output(FILE *out, const response *resp) {
    fputs("\"output\": [", out);
    for (block *b = state_of(resp)->items.first; b; b = b->next) {
        put_item(out, resp, b);
        fputs(b->next ? ", " : "", out);
    }
    fputc(']', out);
}

static void put_usage(FILE *out, const response *resp) {
    fprintf(out,
            ", \"usage\": {\"input_tokens\": %" PRId64
            ", \"input_tokens_details\": {\"cached_tokens\": %" PRId64
            ", \"cache_write_tokens\": 0}, \"output_tokens\": %" PRId64
            ", \"output_tokens_details\": {\"reasoning_tokens\": %" PRId64
            "}, \"total_tokens\": %" PRId64 "}",
            resp->prompt_tokens, resp->cached_tokens, resp->reply_tokens, resp->reasoning_tokens,
            resp->prompt_tokens + resp->reply_tokens);
}

/* `error` is NULL unless the response has failed. */
static void put_response(FILE *out, const response *resp, const api_error *error) {
    const choice *c = resp->choices;
    const char *status = error                ? "failed"
                         : !c->has_ended      ? "in_progress"
                         : c->hit_token_limit ? "incomplete"
                                              : "completed";
    fprintf(out,
            "{\"id\": \"" RESPONSE_PREFIX "%s\", \"object\": \"response\", \"created_at\": %" PRId64
            ", \"status\": \"%s\", \"incomplete_details\": %s, ",
            resp->id, resp->created, status,
            c->hit_token_limit ? "{\"reason\": \"max_output_tokens\"}" : "null");
    put_output(out, resp);
    put_text_member(out, "model", strview_of(resp->served->name));
    fputs(buffer_view(&state_of(resp)->settings).at, out);
    if (error) {
        fprintf(out, ", \"error\": {\"code\": \"%s\"",
                error->status >= STATUS_FAILED ? "server_error" : "invalid_prompt");
        put_text_member(out, "message", strview_of(error->message));
    }
    fputs(error ? "}" : ", \"error\": null", out);
    if (c->has_ended) {
        put_usage(out, resp);
    }
    fputc('}', out);
}

/* The response is stored before it is sent, so the client can continue it at once. */
static void put_final_response(FILE *out, const response *resp) {
    buffer body = {0};
    put_response(buffer_stream(&body), resp, NULL);
    strview input = buffer_view(&state_of(resp)->input);
    if (input.length > 0) {
        buffer output = {0};
        fputc('{', buffer_stream(&output));
        put_output(output.stream, resp);
        fputc('}', output.stream);
        char id[RESPONSE_ID_BYTES];
        snprintf(id, sizeof id, RESPONSE_PREFIX "%s", resp->id);
        const strview parts[STORED_PARTS] = {input, buffer_view(&output), buffer_view(&body)};
        store_add(resp->served->store, strview_of(resp->params.client), id, parts);
        buffer_close(&output);
    }
    fputs(buffer_view(&body).at, out);
    buffer_close(&body);
}

static void begin_event(FILE *out, const response *resp, const char *name) {
    put_event_start(out, name);
    fprintf(out, ", \"sequence_number\": %d", state_of(resp)->sequence_number++);
}

static void put_item_event(FILE *out, const response *resp, const char *name, block *b) {
    begin_event(out, resp, name);
    fprintf(out, ", \"output_index\": %d, \"item\": ", b->index);
    put_item(out, resp, b);
    put_event_end(out);
}

/* Begins an event about what is inside an item. */
static void begin_inner_event(FILE *out, const response *resp, const char *name, const block *b) {
    begin_event(out, resp, name);
    fprintf(out, ", \"output_index\": %d", b->index);
    put_item_id(out, "item_id", resp, b);
}

static void put_part_event(FILE *out, const response *resp, const char *name, block *b) {
    if (form_of(resp, b)->part) {
        begin_inner_event(out, resp, name, b);
        fputs(", \"content_index\": 0, \"part\": ", out);
        put_part(out, resp, b);
        put_event_end(out);
    }
}

static void start_item(FILE *out, response *resp, block *b) {
    put_item_event(out, resp, "response.output_item.added", b);
    put_part_event(out, resp, "response.content_part.added", b);
}

/* A custom tool's input is known only at the end. */
static void add_to_item(FILE *out, response *resp, block *b, strview text) {
    const item_form *form = form_of(resp, b);
    if (form != &custom_form) {
        begin_inner_event(out, resp, form->delta_event, b);
        fputs(form->in_events, out);
        put_text_member(out, "delta", text);
        put_event_end(out);
    }
}

static void end_item(FILE *out, response *resp, block *b) {
    const item_form *form = form_of(resp, b);
    if (form == &custom_form) {
        begin_inner_event(out, resp, form->delta_event, b);
        put_text(out, "delta", resp, b);
        put_event_end(out);
    }
    begin_inner_event(out, resp, form->done_event, b);
    fputs(form->in_events, out);
    put_text(out, form->text_key, resp, b);
    if (form == &function_form) {
        put_tool_name(out, resp, b);
    }
    put_event_end(out);
    put_part_event(out, resp, "response.content_part.done", b);
    put_item_event(out, resp, "response.output_item.done", b);
}

static void put_status_event(FILE *out, response *resp, const char *name, const api_error *error) {
    begin_event(out, resp, name);
    fputs(", \"response\": ", out);
    put_response(out, resp, error);
    put_event_end(out);
}

static void put_stream_start(FILE *out, response *resp) {
    put_status_event(out, resp, "response.created", NULL);
    put_status_event(out, resp, "response.in_progress", NULL);
}

static void put_stream_failure(FILE *out, response *resp, const api_error *error) {
    put_status_event(out, resp, "response.failed", error);
}

static void put_delta(FILE *out, response *resp, choice *c) {
    static const block_writer writer = {start_item, add_to_item, end_item};
    (void)c;
    blocks_take(&state_of(resp)->items, resp, &writer, out);
}

static void put_stream_end(FILE *out, response *resp) {
    begin_event(out, resp,
                resp->choices->hit_token_limit ? "response.incomplete" : "response.completed");
    fputs(", \"response\": ", out);
    put_final_response(out, resp);
    put_event_end(out);
}

static void put_body(FILE *out, response *resp) {
    blocks_take(&state_of(resp)->items, resp, NULL, NULL);
    put_final_response(out, resp);
    fputc('\n', out);
}

static void put_count(FILE *out, response *resp) {
    fprintf(out, "{\"object\": \"response.input_tokens\", \"input_tokens\": %zu}\n",
            resp->params.prompts[0].count);
}

const endpoint responses_create = {.read = responses_read,
                                   .put_stream_start = put_stream_start,
                                   .put_delta = put_delta,
                                   .put_stream_end = put_stream_end,
                                   .put_stream_failure = put_stream_failure,
                                   .put_body = put_body};
const endpoint responses_count = {.read = responses_read, .put_body = put_count};
