/* Reads a config's quantization_config, which says how each module is quantised. Its settings for
 * activations and the KV cache are ignored, since Fata keeps those more exactly. */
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
    STORAGE_FP4,   /* compressed-tensors, with two e2m1 codes in each byte. */
    STORAGE_MODELOPT_FP4,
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

typedef enum { MATCH_NAME, MATCH_REGEX, MATCH_CLASS, MATCH_PART, MATCH_GLOB } module_match;

typedef struct {
    module_match match;
    const char *text;
    const quantized_scheme *scheme; /* NULL leaves the module unquantised. */
} quantized_rule;

/* A zeroed struct describes a checkpoint that is not quantised. */
typedef struct {
    const char *method;
    LIST(quantized_rule) rules;   /* The first that matches decides. */
    const quantized_scheme *only; /* The scheme of a method that has just one; else NULL. */
    bool has_mxfp4_stacks;        /* The experts of gpt-oss, and nothing else, are in MXFP4. */
    const json *layers; /* ModelOpt's mixed precision: an algorithm for each module, or NULL. */
} quantization;

/* `modelopt` is hf_quant_config.json, whose root may be NULL. It counts if config.json, `c`, says
 * nothing. Errors stay in the configs. The result lives in `a`, and borrows from them. */
quantization quantization_read(config *c, config *modelopt, arena *a);
/* Finds a module's scheme, or NULL if the config leaves it unquantised. `class_name` is the
 * module's class in PyTorch, such as "Linear". */
const quantized_scheme *quantization_find(const quantization *q, const char *module,
                                          const char *class_name);

weight_format quantized_format(const quantized_scheme *s);

#endif
