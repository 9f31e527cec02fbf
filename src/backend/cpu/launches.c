#include "backend/cpu/launches.h"

#include "backend/cpu/product.h"
#include "backend/cpu/routed.h"
#include "base/util.h"

enum {
    /* More than one, so that a thread that falls behind gets less to do. */
    SHARES_A_THREAD = 2,
    /* A prefill chunk's schedules are for this many, so that the real number changes no bit. */
    PREFILL_WORKERS = 8,
};

/* A prefill chunk's operands are not rounded, as a step's are not. */
tile_machine launch_machine(const launch_shape *launch, int threads, bool has_pairs) {
    bool prefills = launch->prefill_rows > 0;
    return (tile_machine){.workers = prefills ? PREFILL_WORKERS : threads,
                          .arch = has_pairs && !prefills ? ARCH_CPU_BF16 : ARCH_CPU,
                          .dynamic_rows = prefills,
                          .cached = true};
}

static bool can_group(const block_graph *b, contraction_form *form) {
    return !form_contraction(b, form) && form_routed(b, form) && product_fits(b, form) &&
           block_count(b) == 1 && form->choice == NO_INDEX &&
           form->rows & index_bit(PREFILL_ROW_INDEX);
}

task_code launch_prepare(const block_graph *b, const tile_machine *machine, arena *a) {
    task_code code = {b, .kind = SHAPED_GROUPED};
    if (machine->dynamic_rows && can_group(b, &code.contraction)) {
        code.scratch_floats = routed_prefill_scratch_floats(b, &code.contraction);
        return code;
    }
    code = (task_code){b, SHAPED_TILES, .tiles = kernel_compile(b, machine, a)};
    code.scratch_floats = kernel_memory_bytes(code.tiles) / (int64_t)sizeof(float);
    return code;
}

void launch_divide(const task_code *code, int rows, int threads, tile_grid *out) {
    if (code->kind == SHAPED_TILES) {
        grid_divide(code->tiles, rows, threads, out);
    } else {
        out->rows = rows;
        out->shares = threads > 1 ? threads * SHARES_A_THREAD : 1;
    }
}

void launch_run_share(const task_code *code, const task_context *c, char *const *params,
                      const tile_grid *grid, int share) {
    if (code->kind == SHAPED_TILES) {
        kernel_run_share(code->tiles, grid, share,
                         &(tile_context){c->simd, params, (char *)c->scratch});
        return;
    }
    eval_begin(c->ev, code->block, 0, params);
    eval_set_span(c->ev, PREFILL_ROW_INDEX, 0, grid->rows);
    routed_run_share(c, &code->contraction, share, grid->shares);
}
