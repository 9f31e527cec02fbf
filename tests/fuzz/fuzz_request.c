/* The input has three parts: a letter that picks the endpoint, a request's body, and a model's
 * reply. The reply must give the same events character by character as whole. */
#include "harness.h"
#include "server/ollama/ollama.h"
#include "server/openai/openai.h"
#include "serving.h"

static void check_parsing(const parser_config *config, strview reply) {
    output_parser whole = output_parser_new(config);
    output_parser bytewise = output_parser_new(config);
    output_parser_push(&whole, -1, reply);
    for (size_t at = 0, length; at < reply.length; at += length) {
        length = utf8_first_length(reply.at + at, reply.length - at, &(bool){true});
        output_parser_push(&bytewise, -1, (strview){reply.at + at, length});
    }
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
    if (is_good && params.grammar.compiled) {
        buffer reply = {0};
        draw_reply(params.grammar.compiled, body.length, &reply);
        check_parsing(&params.parser_config, buffer_view(&reply));
        buffer_close(&reply);
    }
    params_close(&params);
}
