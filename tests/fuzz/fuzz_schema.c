/* A JSON schema. A reply that follows its grammar to the end must be JSON. */
#include "harness.h"
#include "serving.h"

static void check_reply(fata_grammar *g, uint64_t seed) {
    buffer reply = {0};
    fputs("{\"reply\": ", buffer_stream(&reply));
    if (draw_reply(g, seed, &reply)) {
        fputs("}", buffer_stream(&reply));
        api_error error = {0};
        json_object_put(document_parse(buffer_view(&reply), "the reply", &error));
        if (error.status) {
            give_up(error.message);
        }
    }
    buffer_close(&reply);
}

void fuzz(part input) {
    fata_grammar *g;
    fata_error err = {""};
    fata_status status =
        fata_grammar_from_schema(small_model()->tokenizer, input.at, input.length, &g, &err);
    if (accepted(status, err.message)) {
        check_reply(g, input.length);
    }
    fata_grammar_free(g);
}
