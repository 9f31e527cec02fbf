#include "backend/cpu/code.h"

#include "backend/descriptor.h"
#include "base/util.h"
#include "ir/rewrite.h"
#include "tile/grouping.h"
#include "tile/normalize.h"

/* A prefill step's schedules are for this many threads, so that the real number changes no bit. */
enum { PREFILL_WORKERS = 8 };

/* Unless a model may round its operands, its results do not depend on the processor's pairs. */
static tile_machine machine_for(const launch_shape *launch, cpu_traits cpu) {
    bool prefills = launch->prefill_rows > 0;
    bool pairs = cpu.has_pairs && launch->called && (!prefills || cpu.may_round);
    return (tile_machine){.workers = prefills ? PREFILL_WORKERS : cpu.threads,
                          .arch = pairs ? ARCH_CPU_BF16 : ARCH_CPU,
                          .rounds = cpu.has_rounded && cpu.may_round,
                          .fixed_threads = !launch->separate,
                          .one_order = !launch->called,
                          .dynamic_rows = prefills,
                          .cached = true};
}

static void add_pass(cpu_code *code, const block_graph *b, const tile_machine *machine, arena *a) {
    const cpu_kernel *k = kernel_compile(b, machine, a);
    LIST_PUSH(a, code->passes, (cpu_pass){.kernel = k});
    code->memory_bytes = MAX(code->memory_bytes, kernel_memory_bytes(k));
    code->estimate_ns += k->program->estimate_ns;
}

static const block_graph *with_stores(const block_graph *b, int first, int end, arena *a) {
    rewriter r = rewriter_keeping_params(b, a);
    for (const store *s = b->stores.at + first; s < b->stores.at + end; s++) {
        rewrite_store(&r, s, s->domain);
    }
    return r.to;
}

/* Where a block reads what it stores, as attention reads the rows that it appends, each such store
 * is done whole before the next begins. */
static cpu_code in_order(const block_graph *b, const tile_machine *machine, arena *a) {
    cpu_code code = {0};
    int first = 0;
    for (int i = 0; i < b->stores.count - 1 && block_reads_own_stores(b); i++) {
        if (b->params.at[b->stores.at[i].param].role == ROLE_STATE) {
            if (first < i) {
                add_pass(&code, with_stores(b, first, i, a), machine, a);
            }
            add_pass(&code, with_stores(b, i, i + 1, a), machine, a);
            first = i + 1;
        }
    }
    add_pass(&code, first ? with_stores(b, first, b->stores.count, a) : b, machine, a);
    return code;
}

static cpu_code compile_for(const block_graph *b, tile_machine machine, arena *a) {
    cpu_code plain = in_order(b, &machine, a);
    const block_graph *passes[GROUPING_PASSES];
    int route;
    if (machine.fixed_threads || !block_reduced(b) || !tile_group(b, &machine, a, passes, &route)) {
        return plain;
    }
    cpu_code grouped = {.table_bytes = layout_bytes(&passes[0]->params.at[b->params.count])};
    for (int i = 0; i < GROUPING_PASSES; i++) {
        add_pass(&grouped, passes[i], &machine, a);
    }
    return grouped.estimate_ns < plain.estimate_ns ? grouped : plain;
}

cpu_code code_compile(const block_graph *b, const launch_shape *launch, cpu_traits cpu, arena *a) {
    return compile_for(b, machine_for(launch, cpu), a);
}

static bool is_row_index(const block_graph *b, expr_id subscript) {
    const expr *e = block_expr(b, subscript);
    return subscript && e->op == OP_INDEX && e->index == PREFILL_ROW_INDEX;
}

/* Whether the kernel's first index counts the step's rows: it subscripts a tensor that is by row,
 * and is never reduced. What the kernel stores under that index is then by row too. */
static bool follows_rows(const mugraph *m, const mu_kernel *k, int rows, bool *by_row) {
    const block_graph *b = m->codes.at[k->code];
    bool follows = false;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        follows |=
            e->op == OP_LOAD && by_row[k->args[e->param]] && is_row_index(b, e->subscripts[0]);
    }
    follows &=
        b->extents[PREFILL_ROW_INDEX] == rows && !(block_reduced(b) & index_bit(PREFILL_ROW_INDEX));
    for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
        by_row[k->args[s->param]] |= follows && is_row_index(b, s->subscripts[0]);
    }
    return follows;
}

/* For each block graph, whether it must compute all its points. */
static bool *find_fixed(const mugraph *m, arena *a) {
    bool *fixed = ARENA_NEW(a, bool, m->codes.count);
    bool *by_row = ARENA_NEW(a, bool, m->tensors.count);
    for (int i = 0; i < m->tensors.count; i++) {
        by_row[i] = m->tensors.at[i].layout.role == ROLE_STEP;
    }
    int rows = m->launch.called ? 0 : step_shape_of(m).rows;
    int head_stage = mugraph_head_stage(m);
    for (const mu_kernel *k = m->kernels.at; k < m->kernels.at + m->kernels.count; k++) {
        fixed[k->code] |= m->launch.prefill_rows
                              ? k->stage >= head_stage
                              : rows <= MOST_LOOP_ROWS || !follows_rows(m, k, rows, by_row);
    }
    return fixed;
}

cpu_code *code_compile_all(const mugraph *m, cpu_traits cpu, arena *a) {
    cpu_code *codes = ARENA_NEW(a, cpu_code, m->codes.count);
    const bool *fixed = find_fixed(m, a);
    tile_machine machine = machine_for(&m->launch, cpu);
    for (int i = 0; i < m->codes.count; i++) {
        machine.dynamic_rows = !fixed[i];
        codes[i] = compile_for(m->codes.at[i], machine, a);
    }
    return codes;
}
