/* The input has three parts: two letters, a request's body, and a reply. The first letter picks the
 * endpoint, and the second's bits pick what the template is said to show. The template insists on
 * turns that alternate, so most chats need repairs. All that is written must be JSON. */
#include "chat/messages.h"
#include "harness.h"
#include "server/anthropic/anthropic.h"
#include "server/ollama/ollama.h"
#include "server/openai/openai.h"
#include "server/responses/responses.h"
#include "serving.h"

static const fata_tokenizer *strict_tokenizer(bool takes_tools) {
#define TURNS                                                                          \
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}" \
    "{{ raise_exception('order') }}{% endif %}{{ m.content }}{% endfor %}"
    const char *template =
        takes_tools ? "<tool_call>{\"name\": \"probe\", \"arguments\": 1}" TURNS : TURNS;
    static fata_tokenizer *opened[2];
    fata_tokenizer **t = &opened[takes_tools];
    if (!*t) {
        EXPECT(fata_tokenizer_open("random:smollm2-135m", NULL, NULL, t, NULL) == FATA_OK);
        EXPECT(fata_set_chat_template(*t, template, strlen(template), NULL) == FATA_OK);
    }
    return *t;
}

static void expect_json_lines(strview text) {
    while (text.length > 0) {
        strview line = {text.at, strview_find(text, "\n")};
        EXPECT(line.length < text.length);
        text = strview_from(text, line.length + 1);
        line = strview_from(line, strview_starts_with(line, strview_of("data: ")) ? 6 : 0);
        if (strview_starts_with(line, strview_of("{"))) {
            api_error error = {0};
            json_object_put(document_parse(line, "a line", &error));
            /* An event holds the request's tools one level deeper than the request did. */
            EXPECT(!error.status || strstr(error.message, "nests deeper"));
        }
    }
}

static void write_reply(FILE *out, const endpoint *handlers, response *resp, strview reply) {
    const struct {
        fata_event_kind kind;
        strview text;
    } events[] = {
        {FATA_EVENT_REASONING, reply},
        {FATA_EVENT_CONTENT, reply},
        {FATA_EVENT_CALL, strview_of("now")},
        {FATA_EVENT_ARGUMENTS, reply},
        {FATA_EVENT_CALL_BROKEN, strview_of("")},
        {FATA_EVENT_CALL, strview_of("now")},
        {FATA_EVENT_ARGUMENTS, strview_of("{\"input\": \"a\"}")},
        {FATA_EVENT_CALL_END, strview_of("")},
    };
    choice *c = resp->choices;
    bool streams = resp->params.streams && handlers->put_stream_end;
    if (streams && handlers->put_stream_start) {
        handlers->put_stream_start(out, resp);
    }
    for (size_t i = 0; i < sizeof events / sizeof *events; i++) {
        bool is_broken_call = i >= 2 && i <= 4;
        if (is_broken_call && !resp->params.parser_config.streams_calls) {
            continue;
        }
        events_add(&c->parser.events, events[i].kind, events[i].text);
        c->has_ended = events[i].kind == FATA_EVENT_CALL_END;
        if (streams && handlers->put_delta &&
            (resp->params.parser_config.streams_calls || c->has_ended)) {
            handlers->put_delta(out, resp, c);
            choice_mark_sent(c);
        }
    }
    (streams ? handlers->put_stream_end : handlers->put_body)(out, resp);
}

static bool answer(const endpoint *handlers, const served_model *s, strview body, strview reply) {
    choice c = {0};
    response resp = {
        .served = s, .id = "000000000000000000000000", .choices = &c, .choice_count = 1};
    params_open(&resp.params);
    params_set_client(&resp.params, strview_of("me"));
    api_error error = {0};
    fields request = {.object = messages_parse_body(body, "the body", &error), .error = &error};
    bool is_good = request.object && handlers->read(&resp.params, s, &request);
    json_object_put(request.object);
    EXPECT(is_good == accepted(error.status, error.message));
    if (is_good) {
        buffer out = {0};
        c.prompt = resp.params.prompts;
        write_reply(buffer_stream(&out), handlers, &resp, reply);
        expect_json_lines(buffer_view(&out));
        buffer_close(&out);
    }
    choice_free(&c);
    params_close(&resp.params);
    return is_good;
}

void fuzz(part input) {
    static const endpoint *const endpoints[] = {
        &responses_create, &anthropic_messages, &openai_chat,       &ollama_chat, &responses_count,
        &anthropic_count,  &openai_tokenize,    &openai_detokenize, &ollama_pull, &ollama_show};
    part letters = next_part(&input);
    part body = next_part(&input);
    unsigned place = letters.length ? (unsigned)(*letters.at - 'a') : 0;
    unsigned bits = letters.length > 1 ? (unsigned char)letters.at[1] : 0;
    served_model s = *small_model();
    s.tokenizer = strict_tokenizer(bits & 8);
    s.traits.shows_system = bits & 1;
    s.traits.shows_late_system = bits & 2;
    s.traits.one_call_a_message = bits & 4;
    s.store = store_new();
    strview reply = {input.at, input.length};
    /* This stores a response for the body to continue. */
    EXPECT(answer(&responses_create, &s, strview_of("{\"input\": \"Hi\"}"), reply));
    answer(endpoints[place % (sizeof endpoints / sizeof endpoints[0])], &s,
           (strview){body.at, body.length}, reply);
    store_free(s.store);
}
