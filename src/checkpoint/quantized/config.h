/* What a config's quantization_config says of each module. Whatever it says of activations is
 * passed over, since those are never quantised. */
#ifndef FATA_CHECKPOINT_QUANTIZED_CONFIG_H
#define FATA_CHECKPOINT_QUANTIZED_CONFIG_H

#include "base/arena.h"
#include "checkpoint/config.h"
#include "quant/formats.h"

/* The tensors that hold a matrix. matrix.c has their names and shapes. */
typedef enum {
    STORAGE_FP8,
    STORAGE_AWQ,
    STORAGE_GPTQ,
    STORAGE_BYTES, /* Of compressed-tensors, as is the next. */
    STORAGE_WORDS,
} quantized_storage;

/* As a block's extent: all of the matrix's. */
enum { BLOCK_WHOLE = CONFIG_MAX_SIZE * 4 };

typedef struct {
    quantized_storage storage;
    format_kind kind;
    int64_t block_rows, block_columns; /* That share a scale. */
    bool has_zeros;
    bool zeros_less_one; /* GPTQ's first version. */
    bool reorders;       /* A group's columns are not neighbours. */
} quantized_scheme;

typedef enum { MATCH_NAME, MATCH_REGEX, MATCH_CLASS, MATCH_PART } module_match;

typedef struct {
    module_match match;
    const char *text;
    const quantized_scheme *scheme; /* NULL leaves the module unquantised. */
} quantized_rule;

/* Zeroed, it is that of a checkpoint that is not quantised. */
typedef struct {
    const char *method;
    LIST(quantized_rule) rules;   /* The first that matches decides. */
    const quantized_scheme *only; /* Of a method that states one scheme for all. */
} quantization;

/* Errors stay in the config. The result lives in `a`, and borrows from the config. */
quantization quantization_read(config *c, arena *a);
/* `class_name` is the module's in PyTorch. NULL if the config leaves it unquantised. */
const quantized_scheme *quantization_find(const quantization *q, const char *module,
                                          const char *class_name);

weight_format quantized_format(const quantized_scheme *s);

#endif
