/* The input has three parts: a letter that picks the endpoint, a request's body, and a model's
 * reply. A second letter makes the bytes 1 to 4 the markers' tokens. The reply must parse into the
 * same content, reasoning and calls however it is cut into deltas. */
#include "harness.h"
#include "server/ollama/ollama.h"
#include "server/openai/openai.h"
#include "serving.h"

/* Each byte is a token. One that may be a marker is pushed alone, as in the server. */
static void push_deltas(output_parser *s, strview reply, size_t max_bytes) {
    while (reply.length > 0) {
        size_t length = 0;
        while (length < reply.length && length < max_bytes &&
               marker_of(&s->config->tokens, (unsigned char)reply.at[length]) == MARKS) {
            length++;
        }
        marker found = length ? MARKS : output_parser_find_marker(s, (unsigned char)*reply.at);
        length += length == 0;
        if (found < MARKS) {
            output_parser_push_marker(s, found);
        } else {
            output_parser_push(s, (strview){reply.at, length});
        }
        reply = strview_from(reply, length);
    }
}

static void check_parsing(const parser_config *config, strview reply) {
    output_parser whole = output_parser_new(config);
    output_parser bytewise = output_parser_new(config);
    push_deltas(&whole, reply, reply.length);
    push_deltas(&bytewise, reply, 1);
    output_parser_finish(&whole);
    output_parser_finish(&bytewise);
    EXPECT(whole.events.count == bytewise.events.count);
    for (int i = 0; i < whole.events.count; i++) {
        EXPECT(strview_equals(whole.events.at[i].text, bytewise.events.at[i].text));
    }
    output_parser_free(&whole);
    output_parser_free(&bytewise);
}

void fuzz(part input) {
    static const endpoint *const endpoints[] = {&openai_chat, &openai_completion, &ollama_chat,
                                                &ollama_generate};
    part letter = next_part(&input);
    part body = next_part(&input);
    unsigned place = letter.length ? (unsigned)(*letter.at - 'a') : 0;
    served_model s = *small_model();
    s.call_format = (tool_call_format)(place / 4 % (CALLS_LLAMA + 1));
    if (letter.length > 1) {
        s.markers = (marker_tokens){{1, 2, 3, 4}};
    }
    api_error error = {0};
    request_params params;
    params_open(&params);
    fields request = {.object = document_parse((strview){body.at, body.length}, "the body", &error),
                      .error = &error};
    bool is_good = request.object && endpoints[place % 4]->read(&params, &s, &request);
    json_object_put(request.object);
    EXPECT(is_good == accepted(error.status, error.message));
    if (is_good) {
        check_parsing(&params.parser_config, (strview){input.at, input.length});
    }
    if (is_good && params.grammar.root) {
        buffer reply = {0};
        draw_reply(&params.grammar, body.length, &reply);
        check_parsing(&params.parser_config, buffer_view(&reply));
        buffer_close(&reply);
    }
    params_close(&params);
}
