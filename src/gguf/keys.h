/* Checked lookups of a GGUF header's values. Errors are sticky, as in checkpoint/config.h: the
 * first is recorded, the lookup returns a usable value, and gguf_keys_check reports it later. A key
 * that begins with a dot is the architecture's: ".block_count" may be "llama.block_count". */
#ifndef FATA_GGUF_KEYS_H
#define FATA_GGUF_KEYS_H

#include "gguf/header.h"

/* As the default of gguf_count, it says that the key must exist. */
enum { GGUF_REQUIRED = -1 };

typedef struct {
    const gguf_header *header;
    arena *arena; /* Borrowed. Holds the strings that are returned. */
    const char *architecture;
    fata_status status;
    fata_error error;
} gguf_keys;

gguf_keys gguf_keys_of(const gguf_header *h, arena *a);
PRINTF_LIKE(3) void gguf_fail(gguf_keys *k, fata_status status, const char *format, ...);
/* The message does not name the file. */
fata_status gguf_keys_check(const gguf_keys *k, fata_error *err);

/* The key as the file spells it. */
const char *gguf_key(const gguf_keys *k, const char *key);
bool gguf_has(const gguf_keys *k, const char *key);

/* A whole number from 0 to 2^32 - 1, or an array that has the same one for every layer. */
int64_t gguf_count(gguf_keys *k, const char *key, int64_t otherwise);
/* One that must exist, and may be an array by layer. */
int64_t gguf_count_of_layer(gguf_keys *k, const char *key, int64_t layer);
/* A finite number. */
double gguf_real(gguf_keys *k, const char *key, double otherwise);
bool gguf_flag(gguf_keys *k, const char *key, bool otherwise);
const char *gguf_text(gguf_keys *k, const char *key, const char *otherwise);

/* Arrays. Both give NULL if the key is absent or has another type. */
const gguf_value *gguf_numbers(gguf_keys *k, const char *key);
const gguf_value *gguf_strings(gguf_keys *k, const char *key);

#endif
