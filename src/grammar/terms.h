/* Regular languages over code points, with intersection and complement. A term describes the whole
 * rest of a string, so there is no concatenation: a character is followed by another term. That
 * makes a lookahead a plain intersection. Brzozowski's derivatives turn a term into a DFA. */
#ifndef FATA_GRAMMAR_TERMS_H
#define FATA_GRAMMAR_TERMS_H

#include "grammar/charset.h"
#include "grammar/interner.h"

typedef int32_t term;

/* No string, every string, and only the empty one. */
enum { TERM_NONE, TERM_ALL, TERM_END };

typedef struct {
    arena arena;
    interner terms, charsets;
    interner categories; /* The sets of \p{...}, by name. */
    LIST(struct term_state) states;
    LIST(term) stack;
    int32_t visit, depth;
    /* Steps that are left. Once this is negative, results mean nothing and every call is quick. */
    int64_t budget;
} term_store;

void terms_open(term_store *s);
void terms_close(term_store *s);

/* Returns the number of a set, for term_char. */
int32_t terms_charset(term_store *s, charset set);
term term_char(term_store *s, int32_t set, term next);
term term_or(term_store *s, term a, term b);
term term_and(term_store *s, term a, term b);
term term_not(term_store *s, term a);
/* `next` at the start of a string, and nothing elsewhere. */
term term_begin(term_store *s, term next);
/* A term that can be used before term_close_loop says what it is. */
term term_open_loop(term_store *s);
void term_close_loop(term_store *s, term loop, term body);
/* Only this UTF-8 text. */
term term_text(term_store *s, const char *text, size_t length);
/* The strings of `count` characters or more. */
term term_at_least(term_store *s, int32_t count);

bool term_matches(term_store *s, term t, const char *text, size_t length);

/* Characters fall into runs, and runs that no set tells apart form a class. State 0 is the start.
 */
typedef struct {
    int32_t state_count, class_count, run_count;
    int32_t *run_starts, *run_classes;
    int32_t ascii_classes[LAST_ASCII + 1];
    int32_t *next; /* [state_count, class_count] */
    bool *accepts;
} dfa;

/* Builds it in `a`. Returns NULL if the budget has run out. */
const dfa *term_dfa(term_store *s, term t, arena *a);

#endif
