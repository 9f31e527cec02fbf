#include "ir/block.h"

#include "base/util.h"

block_graph *block_new(arena *a) {
    block_graph *b = ARENA_NEW(a, block_graph, 1);
    b->arena = a;
    LIST_PUSH(a, b->exprs, (expr){.op = OP_COUNT});
    return b;
}

int block_add_index(block_graph *b, int64_t extent) {
    if (b->index_count == MAX_INDICES) {
        b->out_of_indices = true;
        return 0;
    }
    b->extents[b->index_count] = extent;
    return b->index_count++;
}

int block_count(const block_graph *b) {
    int count = 1;
    for (int i = 0; i < b->cut_count; i++) {
        count *= b->cuts[i].parts;
    }
    return count;
}

static span run_of(int64_t begin, int64_t end) {
    return (span){begin, end, end - begin, end - begin};
}

void block_spans(const block_graph *b, int block, span *spans) {
    for (int i = 0; i < b->index_count; i++) {
        spans[i] = run_of(0, b->extents[i]);
    }
    for (int i = b->cut_count - 1; i >= 0; i--) {
        const cut *c = &b->cuts[i];
        int64_t part = block % c->parts;
        int64_t extent = b->extents[c->index];
        int64_t tiles = ceil_div(extent, c->tile);
        block /= c->parts;
        if (c->cyclic) {
            spans[c->index] = (span){part * c->tile, extent, c->tile, (int64_t)c->parts * c->tile};
        } else {
            spans[c->index] = run_of(tiles * part / c->parts * c->tile,
                                     MIN(extent, tiles * (part + 1) / c->parts * c->tile));
        }
        if (c->part_index != NO_INDEX) {
            spans[c->part_index] = run_of(part, part + 1);
        }
    }
}

const cut *block_cut(const block_graph *b, int index) {
    for (int i = 0; i < b->cut_count; i++) {
        if (b->cuts[i].index == index) {
            return &b->cuts[i];
        }
    }
    return NULL;
}

index_set block_part_indices(const block_graph *b) {
    index_set parts = 0;
    for (int i = 0; i < b->cut_count; i++) {
        parts |= index_bit(b->cuts[i].part_index);
    }
    return parts;
}

bool block_stores_to(const block_graph *b, int param) {
    bool found = false;
    for (int i = 0; i < b->stores.count; i++) {
        found |= b->stores.at[i].param == param;
    }
    return found;
}

int store_inner_index(const block_graph *b, const store *s) {
    for (int64_t i = b->params.at[s->param].shape.rank - 1; i >= 0; i--) {
        index_set own = block_expr(b, s->subscripts[i])->free & s->domain;
        if (own) {
            return index_last(own);
        }
    }
    return NO_INDEX;
}

int64_t block_points(const block_graph *b, index_set indices) {
    int64_t points = 1;
    FOR_EACH_INDEX(index, indices) {
        points *= b->extents[index];
    }
    return points;
}

double block_real_points(const block_graph *b, index_set indices) {
    double points = 1;
    FOR_EACH_INDEX(index, indices) {
        points *= (double)b->extents[index];
    }
    return points;
}

int64_t block_share(const block_graph *b, int index) {
    const cut *c = block_cut(b, index);
    int64_t extent = b->extents[index];
    return c ? MIN(extent, ceil_div(ceil_div(extent, c->tile), c->parts) * c->tile) : extent;
}

int64_t block_share_points(const block_graph *b, index_set indices) {
    int64_t points = 1;
    FOR_EACH_INDEX(index, indices & ~block_part_indices(b)) {
        points *= block_share(b, index);
    }
    return points;
}

static bool same_bytes(const void *a, const void *b, int count, size_t size) {
    return count == 0 || memcmp(a, b, (size_t)count * size) == 0;
}

bool block_equal(const block_graph *a, const block_graph *b) {
    if (a->exprs.count != b->exprs.count || a->params.count != b->params.count ||
        a->stores.count != b->stores.count || a->index_count != b->index_count ||
        a->cut_count != b->cut_count) {
        return false;
    }
    for (expr_id id = 1; id < a->exprs.count; id++) {
        if (!same_bytes(block_expr(a, id), block_expr(b, id), 1, offsetof(expr, reduces))) {
            return false;
        }
    }
    return same_bytes(a->params.at, b->params.at, a->params.count, sizeof(tensor_layout)) &&
           same_bytes(a->stores.at, b->stores.at, a->stores.count, sizeof(store)) &&
           same_bytes(a->extents, b->extents, a->index_count, sizeof(int64_t)) &&
           same_bytes(a->cuts, b->cuts, a->cut_count, sizeof(cut)) &&
           same_bytes(&a->order, &b->order, 1, sizeof a->order);
}

bool *block_live(const block_graph *b, arena *a) {
    bool *live = ARENA_NEW(a, bool, b->exprs.count);
    for (int i = 0; i < b->stores.count; i++) {
        const store *s = &b->stores.at[i];
        live[s->offset] = live[s->value] = live[s->when] = true;
    }
    for (expr_id id = b->exprs.count - 1; id > 0; id--) {
        for (int i = 0; i < ARG_COUNT && live[id]; i++) {
            live[block_expr(b, id)->args[i]] = true;
        }
    }
    live[0] = false;
    return live;
}
