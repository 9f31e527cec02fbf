/* The state behind a fata_grammar. */
#ifndef FATA_GRAMMAR_SHARED_H
#define FATA_GRAMMAR_SHARED_H

#include "grammar/grammar.h"
#include "grammar/vocabulary.h"

struct fata_grammar {
    grammar rules;
    const vocabulary *vocabulary;
};

#endif
