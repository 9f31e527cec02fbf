/* Turns the texts of a fata_reply_form into rules. A marker in them matches only its token. */
#ifndef FATA_CONSTRAINTS_SPELLING_H
#define FATA_CONSTRAINTS_SPELLING_H

#include "app/grammar.h"
#include "fata.h"

typedef struct {
    grammar *g;
    const fata_tokenizer *tokenizer;
    bool may_spell; /* A marker also matches its letters in other tokens. */
} speller;

/* `word` stands for $name or $key, and `inner` for $arguments or $value. */
rule spelling_fill(const speller *s, strview text, strview word, rule inner);
rule spelling_rule(const speller *s, strview text);
/* Matches any text up to the first marker of `text`, and then the rest of it. With `may_end`, the
 * reply may end before the marker. */
rule spelling_until(const speller *s, strview text, bool may_end);
/* Whether the text begins with a marker's token. */
bool spelling_has_token(const speller *s, strview text);

#endif
