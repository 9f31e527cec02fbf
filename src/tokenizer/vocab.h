/* A table from token text to id. */
#ifndef FATA_TOKENIZER_VOCAB_H
#define FATA_TOKENIZER_VOCAB_H

#include "base/arena.h"
#include "tokenizer/span.h"

/* Far above any real vocabulary, and low enough that a table by id stays small. */
enum { TOKEN_ID_LIMIT = 1 << 22 };

typedef struct {
    span text;
    int32_t id;
} vocab_entry;

/* A zeroed struct is empty. */
typedef struct {
    LIST(vocab_entry) entries;
    struct vocab_slot *slots;
    size_t slot_count;
} vocab;

/* Borrows `text`, which must not be there yet. */
void vocab_add(vocab *v, arena *a, span text, int32_t id);
/* -1 when absent. */
int32_t vocab_find(const vocab *v, span text);

#endif
