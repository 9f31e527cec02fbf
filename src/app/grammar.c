#include "app/grammar.h"

#include "app/memory.h"

rule grammar_add(grammar *g, rule_info info) {
    char *text = NEW(char, info.text.length);
    if (info.text.length > 0) {
        memcpy(text, info.text.at, info.text.length);
    }
    g->rules = grow(g->rules, g->count, &g->capacity, sizeof *g->rules);
    g->rules[g->count] =
        (fata_rule){info.kind,    info.first,
                    info.second,  info.min,
                    info.max,     .token = info.token.is_set ? info.token.value : -1,
                    .text = text, .length = info.text.length};
    return ++g->count;
}

static void free_rules(grammar *g) {
    for (int i = 0; i < g->count; i++) {
        free((void *)g->rules[i].text);
        free((void *)g->rules[i].name);
    }
    free(g->rules);
    *g = (grammar){.compiled = g->compiled};
}

bool grammar_finish(grammar *g, rule root, const fata_tokenizer *tokenizer, api_error *error) {
    if (root && !error->status) {
        fata_error err;
        fata_status status = fata_grammar_from_rules(tokenizer, g->rules, (size_t)g->count, root,
                                                     &g->compiled, &err);
        api_error_check(error, "", status, &err);
    }
    free_rules(g);
    return !error->status;
}

void grammar_free(grammar *g) {
    free_rules(g);
    fata_grammar_free(g->compiled);
}

rule grammar_literal(grammar *g, const char *text) {
    return grammar_add(g, (rule_info){FATA_RULE_LITERAL, .text = strview_of(text)});
}

rule grammar_one_of(grammar *g, const char *bytes) {
    return grammar_add(g, (rule_info){FATA_RULE_ONE_OF, .text = strview_of(bytes)});
}

rule grammar_either(grammar *g, rule first, rule second) {
    return grammar_add(g, (rule_info){FATA_RULE_EITHER, .first = first, .second = second});
}

rule grammar_add_choice(grammar *g, rule choices, rule another) {
    return choices ? grammar_either(g, another, choices) : another;
}

rule grammar_repeat(grammar *g, rule body, int32_t min, int32_t max) {
    return grammar_add(g, (rule_info){FATA_RULE_REPEAT, .first = body, .min = min, .max = max});
}

rule grammar_sequence(grammar *g, const rule *parts, size_t count) {
    rule rest = NOTHING;
    for (size_t i = count; i-- > 0;) {
        if (parts[i] && rest) {
            rest = grammar_add(g, (rule_info){FATA_RULE_PAIR, .first = parts[i], .second = rest});
        } else if (parts[i]) {
            rest = parts[i];
        }
    }
    return rest;
}

rule schema_compile(grammar *g, fields *schema, bool needs_object) {
    strview text = schema->object ? document_print(schema->object) : strview_of("{}");
    rule added = grammar_add(
        g, (rule_info){needs_object ? FATA_RULE_ARGUMENTS : FATA_RULE_SCHEMA, .text = text});
    g->rules[added - 1].name = *schema->path ? must(strdup(schema->path)) : NULL;
    return added;
}
