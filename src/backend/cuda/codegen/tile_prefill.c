#include "backend/cuda/codegen/tile_prefill.h"

#include "backend/cuda/codegen/tiles/launch.h"
#include "base/util.h"
#include "ir/expr.h"

static bool is_edge(const block_graph *b, const expr *e) {
    return e->op == OP_LOAD && b->params.at[e->param].role == ROLE_EDGE;
}

/* Whether the offset is that of a matrix whose rows run along `inner`. Gives the first element's.
 */
static bool is_matrix(const block_graph *b, expr_id offset, int outer, int inner, int64_t *pitch,
                      int64_t *first) {
    int64_t stride;
    affine terms = expr_affine(b, offset);
    *first = terms.constant;
    return terms.count == 2 && expr_stride(b, offset, inner, &stride) && stride == 1 &&
           expr_stride(b, offset, outer, pitch) && *pitch > 0;
}

static bool tile_gemm(const block_graph *b, const contraction_form *form, prefill_code *code) {
    const store *s = b->stores.at;
    const expr *operand = block_expr(b, form->operand);
    const expr *matrix = block_expr(b, form->weights[0]);
    gemm_shape *g = &code->gemm;
    *g = (gemm_shape){.outputs = b->extents[form->n],
                      .depth = b->extents[form->k],
                      .type = b->params.at[matrix->param].type};
    code->operand = operand->param;
    code->matrix = matrix->param;
    int64_t firsts[3] = {0};
    bool fits =
        b->stores.count == 1 && s->value == form->products[0] &&
        form->rows == index_bit(PREFILL_ROW_INDEX) && is_edge(b, operand) &&
        is_matrix(b, matrix->args[0], form->n, form->k, &g->matrix_pitch, &firsts[0]) &&
        is_matrix(b, operand->args[0], PREFILL_ROW_INDEX, form->k, &g->operand_pitch, &firsts[1]) &&
        is_matrix(b, s->offset, PREFILL_ROW_INDEX, form->n, &g->result_pitch, &firsts[2]);
    const tensor_layout *layout = &b->params.at[matrix->param];
    if (layout->format.kind) {
        int64_t pitch = layout_pitch(layout);
        code->qblocks_offset =
            qblock_index(pitch, firsts[0] / pitch, 0) * qblock_bytes(layout->format);
        firsts[0] %= QBLOCK_ROWS * pitch;
        code->slice = (matrix_slice){layout->format, .rows = firsts[0] / pitch + g->outputs,
                                     .columns = pitch, .pitch = pitch};
        fits &= g->matrix_pitch == pitch;
    }
    code->matrix_offset = firsts[0] * dtype_table[g->type].bytes;
    return fits && !firsts[1] && !firsts[2];
}

static bool tile_grouped(const block_graph *b, prefill_code *code) {
    const contraction_form *form = &code->grouped;
    const expr *operand = block_expr(b, form->operand);
    int64_t pairs = block_points(b, form->rows);
    int64_t stride;
    code->operand = operand->param;
    code->matrix = block_expr(b, form->weights[0])->param;
    code->shared_bytes = GROUPED_PAIRS * (QBLOCK_COLUMNS + 32) * 2 + (int)pairs * 2 + 32;
    return form->count == 1 && form->choice == NO_INDEX && pairs <= UINT16_MAX &&
           is_edge(b, operand) && expr_stride(b, operand->args[0], form->k, &stride) &&
           stride == 1 && rows_are_copyable(b, form, form->weights[0]) &&
           suits_tensor_cores(b, form->weights[0], b->params.at[code->matrix].type);
}

/* Tensor cores would round it, so such a kernel is a tile program. */
static bool is_f32(const block_graph *b, expr_id matrix) {
    return b->params.at[block_expr(b, matrix)->param].type == DTYPE_F32;
}

static bool tile_kernel(const block_graph *b, prefill_code *code) {
    contraction_form form;
    if (form_contraction(b, &form)) {
        code->kind = PREFILL_GEMM;
        return tile_gemm(b, &form, code);
    }
    if (form_routed(b, &code->grouped) && !is_f32(b, code->grouped.weights[0])) {
        code->kind = PREFILL_GROUPED;
        return tile_grouped(b, code);
    }
    return true;
}

/* What the primitives take as 16 bits is stored so, and so are their results where that is bf16 and
 * not a rank's share of a sum. */
static void narrow(const prefill_code *code, const block_graph *b, const int *args, dtype *types) {
    attention_form attention;
    if (code->kind == PREFILL_GEMM) {
        types[args[code->operand]] = code->gemm.type;
        if (code->gemm.type == DTYPE_BF16 && !b->params.at[b->stores.at[0].param].shared) {
            types[args[b->stores.at[0].param]] = DTYPE_BF16;
        }
    } else if (code->kind == PREFILL_GROUPED) {
        types[args[code->operand]] = b->params.at[code->matrix].type;
    } else if (form_attention(b, &attention) && !is_f32(b, attention.key.load)) {
        const expr *query = block_expr(b, attention.query);
        dtype type = b->params.at[block_expr(b, attention.key.load)->param].type;
        types[args[attention.mean->param]] = type;
        if (is_edge(b, query)) {
            types[args[query->param]] = type;
        }
    }
}

static int add_code(prefill_tiling *t, prefill_code code, const int *args, const dtype *types,
                    arena *a) {
    block_graph *b = &code.block;
    b->params.at = arena_copy(a, b->params.at, sizeof *b->params.at * (size_t)b->params.count);
    for (int p = 0; p < b->params.count; p++) {
        tensor_layout *layout = &b->params.at[p];
        layout->type = types[args[p]];
        layout->role = layout->role == ROLE_EDGE ? ROLE_INPUT : layout->role;
    }
    code.gemm.result_type = b->params.at[b->stores.at[0].param].type;
    for (int i = 0; i < t->codes.count; i++) {
        if (block_equal(&t->codes.at[i].block, b)) {
            return i;
        }
    }
    LIST_PUSH(a, t->codes, code);
    return t->codes.count - 1;
}

static bool has_types_of_a_gemm(const prefill_code *code) {
    const gemm_shape *g = &code->gemm;
    return code->block.params.at[code->operand].type == g->type &&
           (g->result_type == g->type || g->result_type == DTYPE_F32);
}

static fata_status refuse(const mu_kernel *kernel, fata_error *err) {
    return FAIL(err, FATA_UNSUPPORTED, "kernel %s has no form that suits a prefill chunk",
                kernel->name);
}

fata_status tile_prefill(const cuda_device *device, const mugraph *m, arena *a, prefill_tiling *out,
                         fata_error *err) {
    TRY(launch_check(m, err));
    *out = (prefill_tiling){.code_of = ARENA_NEW(a, int, m->kernels.count)};
    prefill_code *untyped = ARENA_NEW(a, prefill_code, m->codes.count);
    dtype *types = ARENA_NEW(a, dtype, m->tensors.count);
    for (int i = 0; i < m->tensors.count; i++) {
        types[i] = m->tensors.at[i].layout.type;
    }
    for (const mu_kernel *k = m->kernels.at; k < m->kernels.at + m->kernels.count; k++) {
        const block_graph *b = m->codes.at[k->code];
        prefill_code *code = &untyped[k->code];
        if (!code->name) {
            *code = (prefill_code){.block = *b, .name = k->name};
            if (!tile_kernel(b, code)) {
                return refuse(k, err);
            }
        }
        narrow(code, b, k->args, types);
    }
    for (int i = 0; i < m->kernels.count; i++) {
        const mu_kernel *k = &m->kernels.at[i];
        out->code_of[i] = add_code(out, untyped[k->code], k->args, types, a);
        const prefill_code *code = &out->codes.at[out->code_of[i]];
        out->expanded_bytes = MAX(out->expanded_bytes, code->slice.rows * code->slice.pitch * 2);
        if (code->kind == PREFILL_GEMM && !has_types_of_a_gemm(code)) {
            return refuse(k, err);
        }
    }
    for (prefill_code *code = out->codes.at; code < out->codes.at + out->codes.count; code++) {
        code->tiles =
            code->kind == PREFILL_TILES ? launch_tiles(device, &code->block, &m->launch, a) : NULL;
    }
    return FATA_OK;
}

int64_t prefill_blocks(const prefill_code *code, int rows) {
    const block_graph *b = &code->block;
    return code->tiles ? launch_blocks(code->tiles, rows)
                       : b->params.at[code->matrix].shape.dims[0] *
                             ceil_div(b->extents[code->grouped.n], GROUPED_OUTPUTS);
}
