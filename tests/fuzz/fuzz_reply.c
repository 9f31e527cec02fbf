/* The parts are tokenizer_config.json, a request with tools, and a model's reply, in which the
 * bytes 1 to 8 are the added tokens. The events must not depend on how the reply is cut, and only a
 * good call's arguments may be whole JSON. */
#include "app/buffer.h"
#include "constraints/reply.h"
#include "harness.h"

enum { LAST_TOKEN = 8 };

static bool is_token(char c) {
    return c >= 1 && c <= LAST_TOKEN;
}

typedef struct {
    buffer log; /* The joined events, each after a byte that UTF-8 lacks. */
    buffer arguments;
    fata_event_kind last;
    bool is_in_call;
} record;

static bool is_object(buffer *text) {
    json_tokener *parser = json_tokener_new_ex(64);
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    strview view = buffer_view(text);
    json *value = json_tokener_parse_ex(parser, view.at, (int)view.length);
    bool is_it = json_object_is_type(value, json_type_object);
    json_object_put(value);
    json_tokener_free(parser);
    return is_it;
}

static void take_events(fata_reader *reader, record *r) {
    for (fata_event e; fata_reader_next(reader, &e);) {
        strview text = {e.text, e.length};
        EXPECT(utf8_is_valid(text));
        EXPECT(r->is_in_call == (e.kind >= FATA_EVENT_ARGUMENTS));
        r->is_in_call = e.kind == FATA_EVENT_CALL || e.kind == FATA_EVENT_ARGUMENTS;
        if (e.kind != r->last) {
            fprintf(buffer_stream(&r->log), "\xFF%d", e.kind);
        }
        r->last = e.kind;
        buffer_add(&r->log, text);
        if (e.kind == FATA_EVENT_ARGUMENTS) {
            buffer_add(&r->arguments, text);
        } else if (e.kind > FATA_EVENT_ARGUMENTS) {
            EXPECT(is_object(&r->arguments) == (e.kind == FATA_EVENT_CALL_END));
            buffer_clear(&r->arguments);
        }
    }
}

static void read_reply(const fata_reader *first, part reply, size_t max_bytes, record *r) {
    fata_reader *reader = fata_reader_twin(first);
    for (size_t at = 0, end; at < reply.length; at = end) {
        bool is_text = !is_token(reply.at[at]);
        for (end = at + 1; is_text && end < reply.length && !is_token(reply.at[end]); end++) {
            if (end - at >= max_bytes && (reply.at[end] & 0xC0) != 0x80) {
                break;
            }
        }
        fata_reader_push(reader, is_text ? -1 : reply.at[at], is_text ? reply.at + at : NULL,
                         end - at);
        take_events(reader, r);
    }
    fata_reader_finish(reader);
    take_events(reader, r);
    EXPECT(!r->is_in_call);
    buffer_close(&r->arguments);
    fata_reader_close(reader);
}

static void check_cuts(const fata_tokenizer *t, json *tools, part reply) {
    static const char *const stops[] = {"</think>", "."};
    int32_t prompt = (int32_t)(reply.length % (LAST_TOKEN + 1));
    fata_reader_options options = {.size = sizeof options,
                                   .prompt = &prompt,
                                   .prompt_count = reply.length % 5 == 0,
                                   .tools = tools ? document_print(tools).at : NULL,
                                   .stops = stops,
                                   .stop_count = reply.length % 7 ? 0 : 2,
                                   .streams_calls = reply.length % 4 > 0,
                                   .calls_first = reply.length % 11 == 0,
                                   .is_constrained = reply.length % 3 == 0};
    fata_reader *first;
    fata_error err;
    if (accepted(fata_reader_open(t, &options, &first, &err), err.message)) {
        record whole = {.last = FATA_EVENT_CALL_END};
        record cut = whole;
        read_reply(first, reply, reply.length, &whole);
        read_reply(first, reply, 1, &cut);
        EXPECT(strview_equals(buffer_view(&whole.log), buffer_view(&cut.log)));
        buffer_close(&whole.log);
        buffer_close(&cut.log);
        for (size_t i = 0; i < reply.length; i++) {
            fata_reader_stops_apply(first, is_token(reply.at[i]) ? reply.at[i] : 0);
        }
    }
    fata_reader_close(first);
}

static void compile_demands(const fata_tokenizer *t, fields *request, bool needs_call) {
    grammar g = {0};
    reply_demands demands = {t, .request = request, .needs_call = needs_call, .may_reason = true};
    grammar_finish(&g, reply_compile(&g, &demands, request->error), t, request->error);
    accepted(request->error->status, request->error->message);
    grammar_free(&g);
}

void fuzz(part input) {
    static const char words[] = "{\"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0}, "
                                "\"merges\": []}, \"decoder\": {\"type\": \"Fuse\"}}";
    put_file("tokenizer.json", (part){words, strlen(words)});
    put_file("tokenizer_config.json", next_part(&input));
    part body = next_part(&input);
    api_error error = {0};
    fields request = {document_parse((strview){body.at, body.length}, "the body", &error),
                      .error = &error};
    fata_tokenizer *t;
    fata_error err;
    if (accepted(fata_tokenizer_open(scratch_folder(), NULL, NULL, &t, &err), err.message)) {
        const char *warning = fata_reply_form_of(t)->warning;
        accepted(warning != NULL, warning);
        check_cuts(t, member_of(request.object, "tools"), input);
        if (fata_reply_form_of(t)->call) {
            compile_demands(t, &request, input.length % 2);
        }
    }
    json_object_put(request.object);
    fata_tokenizer_close(t);
}
