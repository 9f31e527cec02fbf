/* A JSON schema. A reply that follows its grammar to the end must be JSON. */
#include "grammar/schema.h"
#include "harness.h"
#include "serving.h"

static void check_reply(const grammar *g, uint64_t seed) {
    buffer reply = {0};
    fputs("{\"reply\": ", text_stream(&reply));
    if (draw_reply(g, seed, &reply)) {
        fputs("}", text_stream(&reply));
        problem p = {0};
        json_object_put(document_parse(text_view(&reply), "the reply", &p));
        if (p.status) {
            give_up(p.message);
        }
    }
    buffer_close(&reply);
}

void fuzz(part input) {
    problem p = {0};
    grammar g = {0};
    fields schema = {.object = document_parse((slice){input.at, input.length}, "the schema", &p),
                     .problem = &p};
    if (schema.object) {
        g.root = schema_compile(&g, &schema, false);
    }
    if (accepted(p.status, p.message) && !grammar_is_full(&g) && !grammar_is_circular(&g)) {
        check_reply(&g, input.length);
    }
    grammar_free(&g);
    json_object_put(schema.object);
}
