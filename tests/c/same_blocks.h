/* Compares a block graph with the one that its text parses to. */
#ifndef FATA_TESTS_SAME_BLOCKS_H
#define FATA_TESTS_SAME_BLOCKS_H

#include "checks.h"

#include "base/hash.h"
#include "ir/block.h"

/* Equal for equal expressions, however their nodes are numbered and their integer sums ordered. */
static inline uint64_t *fingerprints(const block_graph *b, arena *a) {
    uint64_t *of = ARENA_NEW(a, uint64_t, b->exprs.count);
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        uint64_t parts[4 + ARG_COUNT + MAX_RANK] = {e->op, (uint64_t)e->index, (uint64_t)e->param};
        memcpy(&parts[3], &e->real, sizeof e->real);
        for (int i = 0; i < ARG_COUNT; i++) {
            parts[4 + i] = of[e->args[i]];
        }
        for (int i = 0; i < MAX_RANK; i++) {
            parts[4 + ARG_COUNT + i] = of[e->subscripts[i]];
        }
        of[id] = e->integer && e->op == OP_CONSTANT ? (uint64_t)e->number
                 : e->integer && e->op == OP_ADD    ? parts[4] + parts[5]
                 : e->integer && e->op == OP_MUL    ? parts[4] * parts[5]
                                                    : hash_bytes(parts, sizeof parts, 0);
    }
    return of;
}

static inline void assert_same_block(const block_graph *x, const block_graph *y, arena *a) {
    const uint64_t *of_x = fingerprints(x, a);
    const uint64_t *of_y = fingerprints(y, a);
    assert_int_equal(x->params.count, y->params.count);
    assert_memory_equal(x->params.at, y->params.at, (size_t)x->params.count * sizeof *x->params.at);
    assert_memory_equal(x->extents, y->extents, sizeof x->extents);
    assert_int_equal(x->cut_count, y->cut_count);
    assert_memory_equal(x->cuts, y->cuts, (size_t)x->cut_count * sizeof(cut));
    assert_int_equal(x->stores.count, y->stores.count);
    for (int i = 0; i < x->stores.count; i++) {
        const store *s = &x->stores.at[i];
        const store *t = &y->stores.at[i];
        assert_true(s->domain == t->domain && s->param == t->param);
        assert_true(of_x[s->offset] == of_y[t->offset] && of_x[s->value] == of_y[t->value]);
        assert_true(of_x[s->when] == of_y[t->when]);
        for (int axis = 0; axis < MAX_RANK; axis++) {
            assert_true(of_x[s->subscripts[axis]] == of_y[t->subscripts[axis]]);
        }
    }
}

#endif
