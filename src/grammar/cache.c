#include "grammar/cache.h"

#include <pthread.h>

#include "app/memory.h"
#include "grammar/schema.h"
#include "grammar/shared.h"

struct grammar_cache {
    const tokenizer *tokenizer;
    pthread_mutex_t lock;
    vocabulary vocabulary;
};

grammar_cache *grammar_cache_new(const tokenizer *t) {
    grammar_cache *cache = NEW(grammar_cache, 1);
    *cache = (grammar_cache){t, .lock = PTHREAD_MUTEX_INITIALIZER};
    return cache;
}

void grammar_cache_free(grammar_cache *cache) {
    if (cache) {
        vocabulary_close(&cache->vocabulary);
        free(cache);
    }
}

static rule add_rule(grammar *g, const fata_rule *r, api_error *error) {
    static const rule_kind kinds[] = {RULE_LITERAL, RULE_PAIR,    RULE_EITHER, RULE_REPEAT,
                                      RULE_ONE_OF,  RULE_NONE_OF, RULE_TOKEN,  RULE_NOTHING,
                                      RULE_NOTHING, RULE_UNTIL};
    strview text = {r->text ? r->text : "", r->length};
    if (kinds[r->kind] != RULE_NOTHING) {
        bool has_token =
            (r->kind == FATA_RULE_TOKEN || r->kind == FATA_RULE_UNTIL) && r->token >= 0;
        return rules_add(
            g,
            (rule_info){
                kinds[r->kind], r->first, r->second, r->min, r->max, text, {has_token, r->token}});
    }
    fields schema = {.object = document_parse(text, "the schema", error), .error = error};
    snprintf(schema.path, sizeof schema.path, "%s", r->name ? r->name : "schema");
    rule result = schema_rules(g, &schema, r->kind == FATA_RULE_ARGUMENTS);
    json_object_put(schema.object);
    return result;
}

fata_status grammar_cache_get(grammar_cache *cache, const fata_rule *rules, size_t count,
                              int32_t root, fata_grammar **out, fata_error *err) {
    pthread_mutex_lock(&cache->lock);
    if (!cache->vocabulary.size) {
        vocabulary_open(&cache->vocabulary, cache->tokenizer, tokenizer_id_count(cache->tokenizer));
    }
    pthread_mutex_unlock(&cache->lock);
    fata_grammar *g = NEW(fata_grammar, 1);
    *g = (fata_grammar){.rules.root = root, .vocabulary = &cache->vocabulary};
    api_error error = {0};
    for (size_t i = 0; i < count; i++) {
        rules_declare(&g->rules);
    }
    for (size_t i = 0; i < count && !rules_is_full(&g->rules); i++) {
        rules_define(&g->rules, (rule)i + 1, add_rule(&g->rules, &rules[i], &error));
    }
    if (rules_is_full(&g->rules)) {
        api_error_set(&error, STATUS_BAD_REQUEST, "the schema is too large");
    } else if (!error.status && rules_is_circular(&g->rules)) {
        api_error_set(&error, STATUS_BAD_REQUEST,
                      "the schema has a $ref that leads back to itself");
    }
    if (error.status) {
        grammar_cache_release(g);
        return FAIL(err, FATA_INVALID, "%s", error.message);
    }
    *out = g;
    return FATA_OK;
}

void grammar_cache_release(fata_grammar *g) {
    if (g) {
        rules_free(&g->rules);
        free(g);
    }
}
