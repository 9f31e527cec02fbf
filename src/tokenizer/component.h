/* Reading a component of tokenizer.json, which is null, one typed op, or a Sequence of them. */
#ifndef FATA_TOKENIZER_COMPONENT_H
#define FATA_TOKENIZER_COMPONENT_H

#include "base/arena.h"
#include "tokenizer/span.h"

enum { COMPONENT_OP_LIMIT = 16 };

typedef struct {
    const char *type;
    fata_status (*read)(void *component, arena *a, const json *op, fata_error *err);
} op_reader;

typedef struct {
    const char *name;         /* The component's key in tokenizer.json. */
    const char *sequence_key; /* Where a Sequence keeps its ops. */
    const op_reader *readers;
    int reader_count;
} component_format;

/* Calls a reader for each op in order, at most COMPONENT_OP_LIMIT times. Refuses other types by
 * name. */
fata_status component_read(const component_format *format, const json *value, void *component,
                           arena *a, fata_error *err);

/* Copies a string that the op must have. */
fata_status component_string(arena *a, const json *op, const char *key, span *out, fata_error *err);
fata_status component_char(arena *a, const json *op, const char *key, span *out, fata_error *err);

typedef enum { PREPEND_NEVER, PREPEND_FIRST, PREPEND_ALWAYS } prepend_scheme;

/* What a piece of text follows, which decides whether a space is put before it. */
typedef enum {
    FOLLOWS_NOTHING,
    FOLLOWS_TOKEN, /* Or an earlier word. */
    FOLLOWS_TEXT   /* The rest of the same text, from which it was cut. */
} text_context;

/* The settings that the Metaspace pre-tokenizer and decoder share. */
fata_status component_metaspace(arena *a, const json *op, span *replacement, prepend_scheme *scheme,
                                fata_error *err);

/* GPT-2's alphabet, which gives each byte a visible character below this limit. */
enum { BYTE_CHAR_LIMIT = 0x144 };

static inline int32_t byte_level_char(int byte) {
    if (byte <= ' ') {
        return 0x100 + byte;
    }
    if (byte >= 0x7F && byte <= 0xA0) {
        return 0x121 + byte - 0x7F;
    }
    return byte == 0xAD ? 0x143 : byte;
}

#endif
