/* GGUF's architectures: the family of each, and what llama.cpp's converter did to its tensors. */
#ifndef FATA_GGUF_ARCHITECTURES_H
#define FATA_GGUF_ARCHITECTURES_H

#include "gguf/config_writer.h"

typedef enum {
    TENSOR_USUAL,
    TENSOR_QUERY,
    TENSOR_KEY,
    TENSOR_NORM,
    TENSOR_ROUTER,
    TENSOR_TABLE,         /* A small one of two axes, which the converter keeps in F32. */
    TENSOR_TAPS,          /* Such a table, of a convolution. It has lost its middle axis of 1. */
    TENSOR_EXPERTS,       /* A stack. The * in its name stands for an expert's index. */
    TENSOR_GATES_AND_UPS, /* The same, with each expert's up_proj below its gate_proj. */
} gguf_role;

/* A module's name in the file and in transformers, where # stands for the layer. Its tensors are
 * its ".weight" and ".bias". */
typedef struct {
    const char *stored, *name;
    gguf_role role;
    bool is_whole; /* The names are a tensor's, and not a module's. */
} module_name;

typedef struct {
    const char *name; /* general.architecture */
    /* Lists that end with a zeroed entry. The first match wins. */
    const module_name *modules[4];
    void (*write_config)(config_writer *w);
    /* In each query and key head, the rows that RoPE pairs are neighbours. */
    bool interleaves_heads;
    bool shifts_gains; /* A norm's stored gain is transformers' plus 1. */
} gguf_architecture;

/* In families.c. Ends with a zeroed entry. */
extern const gguf_architecture gguf_architectures[];

/* Finds a first shard's architecture. Refuses, with the reason, a file that is no model of a
 * supported family. Here and below, messages do not name the file. */
fata_status gguf_find_architecture(const gguf_header *h, const gguf_architecture **out,
                                   fata_error *err);
/* Refuses a shard that has a tensor of a type that is not supported. */
fata_status gguf_check_types(const gguf_header *h, fata_error *err);

/* Gives transformers' name of a tensor, or NULL if the architecture has no such tensor. */
const char *gguf_name_in_model(const gguf_architecture *architecture, const char *stored,
                               gguf_role *role, arena *a);
/* The reverse, for messages. A name that has no counterpart is returned as it is. */
const char *gguf_name_in_file(const gguf_architecture *architecture, const char *name, arena *a);

#endif
