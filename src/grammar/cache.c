#include "grammar/cache.h"

#include <stdlib.h>
#include <string.h>

#include "grammar/schema/schema.h"
#include "grammar/shared.h"

/* Limits on the grammars that nobody uses. */
enum { MAX_IDLE = 16, MAX_IDLE_BYTES = 64 << 20 };

struct grammar_cache {
    const tokenizer *tokenizer;
    pthread_mutex_t vocabulary_lock; /* The first grammar builds the vocabulary. */
    vocabulary vocabulary;
    pthread_mutex_t lock;
    fata_grammar *latest;
};

grammar_cache *grammar_cache_new(const tokenizer *t) {
    grammar_cache *cache = xcalloc(1, sizeof *cache);
    *cache = (grammar_cache){t, PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER};
    return cache;
}

static void destroy(fata_grammar *g) {
    automaton_free(g->automaton);
    rules_close(&g->rules);
    strbuf_free(&g->source);
    free(g);
}

void grammar_cache_free(grammar_cache *cache) {
    while (cache->latest) {
        fata_grammar *g = cache->latest;
        cache->latest = g->older;
        destroy(g);
    }
    vocabulary_close(&cache->vocabulary);
    free(cache);
}

static fata_status check_rules(const fata_rule *rules, size_t count, int32_t root,
                               fata_error *err) {
    if (count > MAX_RULES / 2) {
        return FAIL(err, FATA_UNSUPPORTED, "the grammar is too large: it has %zu rules", count);
    }
    if ((size_t)root > count) {
        return FAIL(err, FATA_INVALID, "the root is rule %d, but there are %zu", root, count);
    }
    for (const fata_rule *r = rules; r < rules + count; r++) {
        const char *problem = (unsigned)r->kind > FATA_RULE_UNTIL ? "is of no known kind"
                              : (size_t)r->first > count || (size_t)r->second > count
                                  ? "refers to a rule that does not exist"
                              : r->min < 0 || r->max < 0     ? "has a negative count"
                              : r->length && !r->text        ? "has a length, but no text"
                              : r->length > JSON_LIMIT_BYTES ? "has too long a text"
                                                             : NULL;
        if (problem) {
            return FAIL(err, FATA_INVALID, "rule %td %s", r - rules + 1, problem);
        }
    }
    return FATA_OK;
}

static strbuf write_source(const fata_rule *rules, size_t count, int32_t root) {
    strbuf source = {0};
    strbuf_append(&source, (const char *)&root, sizeof root);
    for (const fata_rule *r = rules; r < rules + count; r++) {
        int32_t head[] = {(int32_t)r->kind, r->first, r->second,         r->min,
                          r->max,           r->token, (int32_t)r->length};
        strbuf_append(&source, (const char *)head, sizeof head);
        strbuf_append(&source, r->length ? r->text : "", r->length);
    }
    return source;
}

/* The caller's rules are declared first, right after those that every grammar has. */
static rule_id own_id(int32_t given) {
    return given ? FINISH + given : EMPTY;
}

static rule_id add_plain(rule_set *g, const fata_rule *r) {
    switch (r->kind) {
    case FATA_RULE_PAIR:
        return rules_pair(g, own_id(r->first), own_id(r->second));
    case FATA_RULE_EITHER:
        return rules_either(g, own_id(r->first), own_id(r->second));
    case FATA_RULE_REPEAT:
        return rules_repeat(g, own_id(r->first), r->min, r->max);
    case FATA_RULE_ONE_OF:
    case FATA_RULE_NONE_OF:
        return rules_bytes(g, r->text, r->length, r->kind == FATA_RULE_NONE_OF);
    case FATA_RULE_TOKEN:
        return r->token < 0 ? NEVER : rules_add(g, (rule_node){RULE_TOKEN, .token = r->token});
    case FATA_RULE_UNTIL:
        return rules_add_copy(g, (rule_node){RULE_UNTIL, .min = r->min, .token = r->token}, r->text,
                              r->length);
    default:
        return rules_literal(g, r->text, r->length);
    }
}

static bool is_schema(const fata_rule *r) {
    return r->kind == FATA_RULE_SCHEMA || r->kind == FATA_RULE_ARGUMENTS;
}

static fata_status compile(rule_set *g, const fata_rule *rules, int32_t count, fata_error *err) {
    for (int32_t i = 0; i < count; i++) {
        rules_declare(g);
    }
    schema_session *session = schema_session_new(g);
    fata_status status = FATA_OK;
    for (int32_t i = 0; i < count && status == FATA_OK; i++) {
        rule_id body = is_schema(&rules[i]) ? NEVER : add_plain(g, &rules[i]);
        status = is_schema(&rules[i]) ? schema_add(session, &rules[i], &body, err) : FATA_OK;
        rules_define(g, own_id(i + 1), body);
    }
    schema_session_free(session);
    TRY(status);
    if (g->is_full) {
        return FAIL(err, FATA_UNSUPPORTED, "the grammar is too large");
    }
    if (!rules_finish(g)) {
        return FAIL(err, FATA_INVALID, "a rule leads back to itself without taking a byte");
    }
    for (int32_t i = 0; i < count; i++) {
        if (is_schema(&rules[i]) && !g->at[own_id(i + 1)].is_productive) {
            return FAIL(err, FATA_INVALID, "%s allows no value that Fata can write",
                        schema_name(&rules[i]));
        }
    }
    return g->at[g->root].is_productive ? FATA_OK
                                        : FAIL(err, FATA_INVALID, "the grammar matches no text");
}

/* Moves the grammar with this source to the front, and adds a user. If there is none it takes
 * `made`, which may be NULL. */
static fata_grammar *acquire(grammar_cache *cache, const strbuf *source, fata_grammar *made) {
    pthread_mutex_lock(&cache->lock);
    fata_grammar **link = &cache->latest;
    while (*link && ((*link)->source.length != source->length ||
                     memcmp((*link)->source.text, source->text, source->length) != 0)) {
        link = &(*link)->older;
    }
    fata_grammar *g = *link ? *link : made;
    if (g) {
        *link = g->older;
        g->older = cache->latest;
        cache->latest = g;
        g->users++;
    }
    pthread_mutex_unlock(&cache->lock);
    return g;
}

fata_status grammar_cache_get(grammar_cache *cache, const fata_rule *rules, size_t count,
                              int32_t root, fata_grammar **out, fata_error *err) {
    TRY(check_rules(rules, count, root, err));
    pthread_mutex_lock(&cache->vocabulary_lock);
    if (!cache->vocabulary.tokenizer) {
        vocabulary_open(&cache->vocabulary, cache->tokenizer);
    }
    pthread_mutex_unlock(&cache->vocabulary_lock);
    fata_grammar *g = xcalloc(1, sizeof *g);
    *g = (fata_grammar){.vocabulary = &cache->vocabulary,
                        .cache = cache,
                        .source = write_source(rules, count, root),
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .automaton = automaton_new(&g->rules)};
    fata_status status = FATA_OK;
    *out = acquire(cache, &g->source, NULL);
    if (!*out) {
        rules_open(&g->rules);
        g->rules.root = own_id(root);
        status = compile(&g->rules, rules, (int32_t)count, err);
        /* Another thread may have compiled the same one meanwhile. */
        *out = status == FATA_OK ? acquire(cache, &g->source, g) : NULL;
    }
    if (*out != g) {
        destroy(g);
    }
    return status;
}

/* Only for a grammar that nobody uses. */
static size_t count_bytes(const fata_grammar *g) {
    return g->source.length + (size_t)g->rules.count * sizeof(rule_node) +
           g->rules.texts.held_bytes + g->rules.table_bytes + automaton_bytes(g->automaton);
}

void grammar_cache_release(fata_grammar *released) {
    if (!released) {
        return;
    }
    grammar_cache *cache = released->cache;
    pthread_mutex_lock(&cache->lock);
    released->users--;
    int idle = 0;
    size_t idle_bytes = 0;
    for (fata_grammar **link = &cache->latest; *link;) {
        fata_grammar *g = *link;
        if (!g->users && (++idle > MAX_IDLE || (idle_bytes += count_bytes(g)) > MAX_IDLE_BYTES)) {
            *link = g->older;
            destroy(g);
        } else {
            link = &g->older;
        }
    }
    pthread_mutex_unlock(&cache->lock);
}
