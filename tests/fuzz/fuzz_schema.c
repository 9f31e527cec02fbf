/* A JSON schema. A reply that follows its grammar to the end must be JSON. */
#include "grammar/schema.h"
#include "harness.h"
#include "serving.h"

static void check_reply(const grammar *g, uint64_t seed) {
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
    api_error error = {0};
    grammar g = {0};
    fields schema = {.object =
                         document_parse((strview){input.at, input.length}, "the schema", &error),
                     .error = &error};
    if (schema.object) {
        g.root = schema_compile(&g, &schema, false);
    }
    if (accepted(error.status, error.message) && !grammar_is_full(&g) && !grammar_is_circular(&g)) {
        check_reply(&g, input.length);
    }
    grammar_free(&g);
    json_object_put(schema.object);
}
