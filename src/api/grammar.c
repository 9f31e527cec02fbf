/* The public calls on a grammar. */
#include "api/arguments.h"
#include "engine/tokenizer.h"

fata_status fata_grammar_from_rules(const fata_tokenizer *t, const fata_rule *rules, size_t count,
                                    int32_t root, fata_grammar **out, fata_error *err) {
    REQUIRE(out);
    *out = NULL;
    REQUIRE(t);
    REQUIRE(rules);
    return grammar_cache_get(t->grammars, rules, count, root, out, err);
}

fata_status fata_grammar_from_schema(const fata_tokenizer *t, const char *text, size_t length,
                                     fata_grammar **out, fata_error *err) {
    fata_rule schema = {FATA_RULE_SCHEMA, .text = text, .length = length};
    return fata_grammar_from_rules(t, &schema, 1, 1, out, err);
}

void fata_grammar_free(fata_grammar *g) {
    grammar_cache_release(g);
}
