/* The patterns of tokenizer.json: plain strings, and Oniguruma regexes run by PCRE2. */
#ifndef FATA_TOKENIZER_PATTERN_H
#define FATA_TOKENIZER_PATTERN_H

#include "base/arena.h"
#include "tokenizer/span.h"

/* Immutable once made. */
typedef struct {
    span source;
    void *regex; /* NULL for a plain string. */
} pattern;

/* Reads {"String": ...} or {"Regex": ...}. */
fata_status pattern_from_json(arena *a, const json *value, pattern *out, fata_error *err);
/* Borrows `source`, which ends in NUL. Refuses syntax that the two engines read differently. */
fata_status pattern_from_regex(span source, pattern *out, fata_error *err);
/* A zeroed struct is harmless. */
void pattern_free(pattern *p);

/* One thread's working memory for any pattern. A zeroed struct is ready. */
typedef struct {
    void *data, *context;
} pattern_scratch;

void pattern_scratch_free(pattern_scratch *scratch);

/* Start from a zeroed struct. */
typedef struct {
    size_t start, end;
    bool found;
} pattern_match;

/* Moves `match` to the next match in `text`, or clears `found`. */
fata_status pattern_next(const pattern *p, pattern_scratch *scratch, span text,
                         pattern_match *match, fata_error *err);

/* Appends `text` with every match replaced. */
fata_status pattern_replace(const pattern *p, pattern_scratch *scratch, span text, span replacement,
                            soft_buffer *out, fata_error *err);

#endif
