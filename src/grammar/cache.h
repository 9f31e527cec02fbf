/* A tokenizer's compiled grammars. Requests with equal rules get the same one, and so its masks.
 * The latest ones stay after their last user has gone. Any thread may call these functions. */
#ifndef FATA_GRAMMAR_CACHE_H
#define FATA_GRAMMAR_CACHE_H

#include "tokenizer/tokenizer.h"

typedef struct grammar_cache grammar_cache;

/* Borrows the tokenizer. */
grammar_cache *grammar_cache_new(const tokenizer *t);
void grammar_cache_free(grammar_cache *cache);

/* As fata_grammar_from_rules and fata_grammar_free. */
fata_status grammar_cache_get(grammar_cache *cache, const fata_rule *rules, size_t count,
                              int32_t root, fata_grammar **out, fata_error *err);
void grammar_cache_release(fata_grammar *g);

#endif
