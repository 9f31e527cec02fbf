/* The formats that a label such as Q4_K_M gives each matrix, so that a `random:` model reads as
 * many bytes, in the same kernels, as the file would. */
#ifndef FATA_GGUF_MIXES_H
#define FATA_GGUF_MIXES_H

#include "quant/formats.h"

typedef struct weight_mix {
    const char *label;
    format_kind usual, embedding, head;
    format_kind finer; /* For the value and down projections of half of the layers. */
} weight_mix;

/* NULL if there is no such label. Its case does not matter. */
const weight_mix *mix_named(const char *label);
/* Appends the labels, with commas between them. */
void mix_list(strbuf *out);

/* The index of the layer that has a weight of this name, or -1. */
int mix_layer_of(const char *name);
/* The format of a linear layer's matrix, in a model of so many layers. */
format_kind mix_linear_format(const weight_mix *mix, const char *name, int layers);
/* What takes a format's place where a row is not whole blocks of it. */
format_kind mix_fit_format(format_kind kind, int64_t inputs);

#endif
