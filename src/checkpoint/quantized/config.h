/* Reads a config's quantization_config, which says how each module is quantised. Its settings for
 * activations are ignored, since Fata never quantises those. */
#ifndef FATA_CHECKPOINT_QUANTIZED_CONFIG_H
#define FATA_CHECKPOINT_QUANTIZED_CONFIG_H

#include "base/arena.h"
#include "checkpoint/config.h"
#include "quant/formats.h"

/* Which tensors hold a matrix. matrix.c has their names and shapes. */
typedef enum {
    STORAGE_FP8,
    STORAGE_AWQ,
    STORAGE_GPTQ,
    STORAGE_BYTES, /* compressed-tensors, with one code in each byte. */
    STORAGE_WORDS, /* compressed-tensors, with codes packed into 32-bit words. */
} quantized_storage;

/* As block_rows or block_columns, this means the matrix's whole extent. */
enum { BLOCK_WHOLE = CONFIG_MAX_SIZE * 4 };

typedef struct {
    quantized_storage storage;
    format_kind kind;
    int64_t block_rows, block_columns; /* The block of weights that share a scale. */
    bool has_zeros;
    bool zeros_less_one; /* GPTQ's first format stores each zero point minus one. */
    bool reorders;       /* Activation order (desc_act): a group's columns are scattered. */
} quantized_scheme;

typedef enum { MATCH_NAME, MATCH_REGEX, MATCH_CLASS, MATCH_PART } module_match;

typedef struct {
    module_match match;
    const char *text;
    const quantized_scheme *scheme; /* NULL leaves the module unquantised. */
} quantized_rule;

/* A zeroed struct describes a checkpoint that is not quantised. */
typedef struct {
    const char *method;
    LIST(quantized_rule) rules;   /* The first that matches decides. */
    const quantized_scheme *only; /* The one scheme of FP8, AWQ or GPTQ; else NULL. */
    bool has_mxfp4_stacks;        /* The experts of gpt-oss, and nothing else, are in MXFP4. */
} quantization;

/* Errors stay in the config. The result lives in `a`, and borrows from the config. */
quantization quantization_read(config *c, arena *a);
/* Finds a module's scheme, or NULL if the config leaves it unquantised. `class_name` is the
 * module's class in PyTorch, such as "Linear". */
const quantized_scheme *quantization_find(const quantization *q, const char *module,
                                          const char *class_name);

weight_format quantized_format(const quantized_scheme *s);

#endif
