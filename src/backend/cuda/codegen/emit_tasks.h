/* The bodies of a block graph's two device functions: the consumers', and the loader's. */
#ifndef FATA_CUDA_CODEGEN_EMIT_TASKS_H
#define FATA_CUDA_CODEGEN_EMIT_TASKS_H

#include "backend/cuda/codegen/emitter.h"
#include "backend/cuda/codegen/tiling.h"

void emit_contraction(emitter *e, const contraction_tiling *t);
void emit_contraction_loads(emitter *e, const contraction_tiling *t);
/* Of a format that is not plain. */
const char *unpacker_type(emitter *e, weight_format format);

void emit_attention(emitter *e, const attention_tiling *t);
void emit_attention_loads(emitter *e, const attention_tiling *t);
/* Defines `limit`, for any kind of attention. */
void emit_limit(emitter *e, const attention_form *form);
/* Needs `limit` and a form with `before`. Returns the first position that the mask leaves. */
const char *emit_start(emitter *e, const attention_form *form);
/* Does the form's store of a shift, if it has one. `top` is the text of the largest score. */
void emit_shift(emitter *e, const attention_form *form, const char *top, const char *when);

void emit_flash(emitter *e, const flash_tiling *t);
void emit_flash_loads(emitter *e, const flash_tiling *t);

/* For any block graph. It loads nothing through the ring. */
void emit_loops(emitter *e);

#endif
