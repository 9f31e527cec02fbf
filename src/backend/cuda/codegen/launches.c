#include "backend/cuda/codegen/launches.h"

#include "backend/cuda/codegen/source.h"
#include "backend/cuda/codegen/tiles/launch.h"
#include "backend/cuda/codegen/tiles/tile_emitter.h"
#include "backend/cuda/device/abi.h"
#include "base/util.h"
#include "ir/forms.h"

static bool is_edge(const block_graph *b, const expr *e) {
    return e->op == OP_LOAD && b->params.at[e->param].role == ROLE_EDGE;
}

/* An edge that a 16-bit matrix multiplies is stored in that type. */
static void narrow_operand(const block_graph *b, expr_id operand, expr_id matrix, const int *args,
                           dtype *types) {
    dtype type = b->params.at[block_expr(b, matrix)->param].type;
    if (dtype_is_half(type) && is_edge(b, block_expr(b, operand))) {
        types[args[block_expr(b, operand)->param]] = type;
    }
}

/* What a prefill step's products take as 16 bits is stored so, and so are their results where that
 * is bf16 and not a rank's share of a sum. */
static void narrow(const block_graph *b, const int *args, dtype *types) {
    contraction_form product;
    attention_form attention;
    if (form_contraction(b, &product) || form_routed(b, &product)) {
        narrow_operand(b, product.operand, product.weights[0], args, types);
        if (b->params.at[block_expr(b, product.weights[0])->param].type == DTYPE_BF16 &&
            !b->params.at[b->stores.at[0].param].shared) {
            types[args[b->stores.at[0].param]] = DTYPE_BF16;
        }
    } else if (form_attention(b, &attention)) {
        narrow_operand(b, attention.query, attention.key.load, args, types);
        types[args[attention.mean->param]] =
            b->params.at[block_expr(b, attention.key.load)->param].type;
    }
}

void launch_compile(const cuda_device *device, const launch_shape *launch, arena *a,
                    launch_code *code) {
    tile_machine machine = {device->workers,
                            device->arch,
                            device->shared_bytes,
                            .tma = device->bulk_copy,
                            .dynamic_rows = launch->prefill_rows > 0,
                            .draw = device->draw};
    const block_graph *passes[GROUPING_PASSES];
    code->passes[0] = tile_compile(&code->block, &machine, a);
    code->pass_count = 1;
    code->ns = code->passes[0]->estimate_ns;
    launch_code grouped = *code;
    if (!tile_group(&code->block, &machine, a, passes, &grouped.route)) {
        return;
    }
    grouped.ns = 0;
    for (grouped.pass_count = 0; grouped.pass_count < GROUPING_PASSES; grouped.pass_count++) {
        grouped.passes[grouped.pass_count] = tile_compile(passes[grouped.pass_count], &machine, a);
        grouped.ns += grouped.passes[grouped.pass_count]->estimate_ns;
    }
    *code = grouped.ns < code->ns ? grouped : *code;
}

static fata_status add_code(const cuda_device *device, const mugraph *m, launch_code code, arena *a,
                            launch_tiling *t, fata_error *err) {
    const block_graph *b = &code.block;
    if (b->params.count >= MOST_LAUNCH_TENSORS) {
        return FAIL(err, FATA_UNSUPPORTED, "a kernel has %d tensors; a GPU takes %d",
                    b->params.count, MOST_LAUNCH_TENSORS - 1);
    }
    launch_compile(device, &m->launch, a, &code);
    if (code.pass_count > 1) {
        t->table_bytes =
            MAX(t->table_bytes, layout_bytes(&code.passes[0]->block->params.at[b->params.count]));
    }
    LIST_PUSH(a, t->codes, code);
    return FATA_OK;
}

fata_status tile_launches(const cuda_device *device, const mugraph *m, arena *a, launch_tiling *out,
                          fata_error *err) {
    *out = (launch_tiling){.code_of = ARENA_NEW(a, int, m->kernels.count)};
    dtype *types = ARENA_NEW(a, dtype, m->tensors.count);
    for (int i = 0; i < m->tensors.count; i++) {
        types[i] = m->tensors.at[i].layout.type;
    }
    for (int k = 0; k < m->kernels.count && m->launch.prefill_rows; k++) {
        narrow(m->codes.at[m->kernels.at[k].code], m->kernels.at[k].args, types);
    }
    for (int k = 0; k < m->kernels.count; k++) {
        const mu_kernel *kernel = &m->kernels.at[k];
        block_graph b = *m->codes.at[kernel->code];
        b.params.at = arena_copy(a, b.params.at, sizeof *b.params.at * (size_t)b.params.count);
        for (int p = 0; p < b.params.count; p++) {
            b.params.at[p].type = types[kernel->args[p]];
        }
        int *code = &out->code_of[k];
        while (*code < out->codes.count && !block_equal(&out->codes.at[*code].block, &b)) {
            ++*code;
        }
        if (*code == out->codes.count) {
            TRY(add_code(device, m, (launch_code){b, .name = kernel->name}, a, out, err));
        }
    }
    return FATA_OK;
}

void emit_launches(const cuda_device *device, const launch_tiling *t, strbuf *source) {
    static const char *const files[] = {"step.h",    "sampling.h",  "abi.h",        "base.cuh",
                                        "qblock.h",  "formats.cuh", "mbarrier.cuh", "reduce.cuh",
                                        "tiles.cuh", "streams.cuh", "products.cuh"};
    emitter e = {.out = source, .called = true};
    strbuf atoms = {0};
    bool used[OP_COUNT] = {0};
    emit(&e, "// Generated by Fata %s for sm_%d and %d SMs. Each kernel is a launch of its own.",
         FATA_VERSION, device->arch, device->workers);
    emit(&e, "#define CALLED 1\n#define BULK_COPY %d", device->bulk_copy);
    for (int i = 0; i < COUNT_OF(files); i++) {
        emit_device_file(source, files[i]);
    }
    for (const launch_code *code = t->codes.at; code < t->codes.at + t->codes.count; code++) {
        for (int pass = 0; pass < code->pass_count; pass++) {
            note_operators(code->passes[pass]->block, used);
        }
    }
    emit_operators(&e, used);
    for (int i = 0; i < t->codes.count; i++) {
        const launch_code *code = &t->codes.at[i];
        for (int pass = 0; pass < code->pass_count; pass++) {
            emit_atoms(&e, code->passes[pass], &atoms);
            emit_heading(&e, i, code->name);
            emit_launch(&e, code->passes[pass], TEXT(&e, "b%d_%d", i, pass));
        }
    }
    strbuf_free(&atoms);
    arena_free(&e.arena);
}
