/* Any block graph, as plain loops: teams of lanes take the points of each store in turn. */
#include <inttypes.h>

#include "base/util.h"
#include "cuda/emit_tasks.h"

enum { TERMS_A_LANE = 4, MOST_UNROLLED_POINTS = 8 };

typedef struct {
    int64_t most_terms;
    bool along_inner; /* Some outermost reducer depends on the inner index. */
} reducers;

static void survey(const block_graph *b, expr_id id, int inner, reducers *found) {
    const expr *x = block_expr(b, id);
    if (op_table[x->op].kind == CLASS_REDUCER) {
        found->most_terms = MAX(found->most_terms, b->extents[x->index]);
        found->along_inner |= expr_uses(b, id, inner);
        return;
    }
    for (int i = 0; i < ARG_COUNT && x->reduces; i++) {
        survey(b, x->args[i], inner, found);
    }
}

static int64_t longest_share(const block_graph *b, int index) {
    const cut *c = block_cut(b, index);
    return c ? ceil_div(ceil_div(b->extents[index], c->tile), c->parts) * c->tile
             : b->extents[index];
}

/* Defines an index from its place in the block's share. Past the share, `inside` becomes false. */
static const char *define_share(emitter *e, int index, const char *place, const char *inside) {
    bool is_cut = block_cut(e->block, index) != NULL;
    const char *begin = is_cut ? TEXT(e, "begin%d", index) : "0";
    const char *end =
        is_cut ? TEXT(e, "end%d", index) : TEXT(e, "%" PRId64, e->block->extents[index]);
    return TEXT(e,
                "const int at%d = %s + %s;\n%s &= at%d < %s;\nconst int i%d = min(at%d, %s - 1);",
                index, begin, place, inside, index, end, index, index, end);
}

/* Whole warps stay in the loop together, since teams exchange values by shuffles. */
static void open_points(emitter *e, index_set indices) {
    int64_t points = 1;
    FOR_EACH_INDEX(index, indices) {
        points *= longest_share(e->block, index);
    }
    const char *type = points > INT32_MAX ? "u64" : "u32";
    emit(e, "#pragma unroll 1");
    emit_open(e, indices,
              "for (%s point = thread / %d; point < %" PRId64 "; point += CONSUMERS / %d)", type,
              e->team, round_up(points, 32 / e->team), e->team);
    emit(e, "bool inside = point < %" PRId64 ";", points);
    FOR_EACH_INDEX(index, indices) {
        int64_t share = longest_share(e->block, index);
        points /= share;
        emit(e, "%s",
             define_share(e, index, TEXT(e, "point / %" PRId64 " %% %" PRId64, points, share),
                          "inside"));
    }
}

static void emit_with_fetch(emitter *e, const store *s, const lane_loop *loop) {
    const expr_id roots[] = {s->value, s->offset, s->when};
    fetch_set set = {0};
    for (int i = 0; i < COUNT_OF(roots); i++) {
        fetch_add(e, &set, roots[i], loop);
    }
    fetch_now(e, &set);
    if (!loop) {
        emit_store(e, s, TEXT(e, "inside && thread %% %d == 0", e->team));
        return;
    }
    emit_loop(e, loop);
    emit_store(e, s, "live");
    emit_close(e);
}

/* For a norm or a softmax: a warp folds the reducers once, and then its lanes take the row. */
static void emit_by_rows(emitter *e, const store *s, int inner) {
    int64_t share = longest_share(e->block, inner);
    lane_loop loop = {
        .binds = index_bit(inner),
        .count = (int)MIN(ceil_div(share, 32), MOST_UNROLLED_POINTS),
        .width = 1,
        .define = TEXT(e, "bool live = inside;\n%s",
                       define_share(e, inner, "along + u * 32 + thread % 32", "live")),
    };
    e->team = 32;
    open_points(e, s->domain & ~loop.binds);
    emit_hoisted(e, s->value, loop.binds);
    emit(e, "#pragma unroll 1");
    emit_open(e, 0, "for (int along = 0; along < %" PRId64 "; along += %d)", share,
              loop.count * 32);
    emit_with_fetch(e, s, &loop);
    emit_close(e);
    emit_close(e);
}

void emit_loops(emitter *e) {
    const block_graph *b = e->block;
    for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
        int inner = store_inner_index(b, s);
        reducers found = {0};
        survey(b, s->value, inner, &found);
        if (found.most_terms && !found.along_inner && inner != NO_INDEX) {
            emit_by_rows(e, s, inner);
        } else {
            /* The team depends on no bucket, so neither does the order of a sum. */
            for (e->team = 1; e->team < 32 && (int64_t)e->team * TERMS_A_LANE < found.most_terms;) {
                e->team *= 2;
            }
            open_points(e, s->domain);
            emit_with_fetch(e, s, NULL);
            emit_close(e);
        }
        if (b->params.at[s->param].role == ROLE_STATE) {
            emit(e, "fence_copies();\nconsumers_meet();");
        }
    }
}
