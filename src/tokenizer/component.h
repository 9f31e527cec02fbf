/* Reads the components of tokenizer.json: the normalizer, pre_tokenizer, post_processor and
 * decoder. Each is null, one operation such as {"type": "NFC"}, or a Sequence of operations. */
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
    const char *sequence_key; /* The key under which a Sequence lists its operations. */
    const op_reader *readers;
    int reader_count;
} component_format;

/* Calls the reader of each operation in order, at most COMPONENT_OP_LIMIT times. A type with no
 * reader is refused by name. */
fata_status component_read(const component_format *format, const json *value, void *component,
                           arena *a, fata_error *err);

/* These copy a required member of an operation: a string, or a string of one character. */
fata_status component_string(arena *a, const json *op, const char *key, span *out, fata_error *err);
fata_status component_char(arena *a, const json *op, const char *key, span *out, fata_error *err);

typedef enum { PREPEND_NEVER, PREPEND_FIRST, PREPEND_ALWAYS } prepend_scheme;

/* What a span of text follows, which decides whether a space is put before it. */
typedef enum {
    FOLLOWS_NOTHING,
    FOLLOWS_TOKEN, /* Or an earlier word. */
    FOLLOWS_TEXT   /* The rest of the same text, from which it was cut. */
} text_context;

/* The settings that the Metaspace pre-tokenizer and decoder share. */
fata_status component_metaspace(arena *a, const json *op, span *replacement, prepend_scheme *scheme,
                                fata_error *err);

/* GPT-2's byte-level alphabet maps each byte to a printable code point below this limit. */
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
