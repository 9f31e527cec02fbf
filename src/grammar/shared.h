/* The state behind a fata_grammar, which all its replies share. */
#ifndef FATA_GRAMMAR_SHARED_H
#define FATA_GRAMMAR_SHARED_H

#include <pthread.h>

#include "grammar/automaton.h"
#include "grammar/vocabulary.h"

struct fata_grammar {
    rule_set rules;
    const vocabulary *vocabulary;

    /* The cache's lock guards these. */
    struct grammar_cache *cache;
    fata_grammar *older;
    strbuf source; /* The caller's rules, as the key of the cache. */
    int users;

    pthread_mutex_t lock; /* Guards the fields below, and the matchers. */
    automaton *automaton;
    size_t kept_bytes; /* The automaton's size after it last dropped its unused states. */
    struct matcher *matchers;
};

#endif
