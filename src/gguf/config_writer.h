/* Writes the members of a config.json from a GGUF file's keys. Errors stay in the keys. */
#ifndef FATA_GGUF_CONFIG_WRITER_H
#define FATA_GGUF_CONFIG_WRITER_H

#include "gguf/file.h"

#define GGUF_EMBEDDING "token_embd.weight"
/* Tensors that belong to the config, and are no weights. */
#define GGUF_ROPE_FACTORS "rope_freqs.weight"
#define GGUF_ROPE_SHORT_FACTORS "rope_factors_short.weight"
#define GGUF_ROPE_LONG_FACTORS "rope_factors_long.weight"

typedef struct {
    const gguf_file *file;
    gguf_keys *keys;
    strbuf text; /* An object that is still open. Of two members with one key, the later holds. */
    int64_t context; /* The original one of RoPE. */
} config_writer;

/* Begins a member, whose value the caller appends. */
void writer_put_key(config_writer *w, const char *name);
/* `value` is JSON. */
void writer_put_json(config_writer *w, const char *name, const char *value);
void writer_put_number(config_writer *w, const char *name, double value);
void writer_put_flag(config_writer *w, const char *name, bool value);
/* Copies a whole number that the file must have. */
int64_t writer_copy_count(config_writer *w, const char *name, const char *key);
/* Copies a number if the file has it, and returns whether it does. */
bool writer_copy_real(config_writer *w, const char *name, const char *key);

bool writer_has_tensor(const config_writer *w, const char *name);
int64_t gguf_head_size(gguf_keys *k);

/* The sizes that all families have, and the end of a reply and how to sample it. */
void writer_put_common(config_writer *w);
/* All that model/decoder.h reads: that, heads, norms and RoPE. */
void writer_put_decoder(config_writer *w, const char *model_type);

/* Its steps, for a family that differs. Between the last two, RoPE's object takes more members. */
typedef struct {
    int64_t kv_heads, head_size, intermediate;
} decoder_sizes;

decoder_sizes gguf_decoder_sizes(gguf_keys *k);
void writer_put_layers(config_writer *w, const char *model_type, decoder_sizes sizes);
void writer_begin_rope(config_writer *w, const char *name, int64_t head_size);
void writer_end_rope(config_writer *w);

#endif
