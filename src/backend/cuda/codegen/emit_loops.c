/* Any block graph, as plain loops: teams of lanes take the points of each store in turn. */
#include <inttypes.h>

#include "backend/cuda/codegen/emit_tasks.h"
#include "base/util.h"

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
    int64_t points = block_share_points(e->block, indices);
    const char *type = points > INT32_MAX ? "u64" : "u32";
    emit(e, "#pragma unroll 1");
    emit_open(e, indices,
              "for (%s point = thread / %d; point < %" PRId64 "; point += CONSUMERS / %d)", type,
              e->team, round_up(points, MAX(32 / e->team, 1)), e->team);
    emit(e, "bool inside = point < %" PRId64 ";", points);
    FOR_EACH_INDEX(index, indices) {
        int64_t share = block_share(e->block, index);
        points /= share;
        emit(e, "%s",
             define_share(e, index, TEXT(e, "point / %" PRId64 " %% %" PRId64, points, share),
                          "inside"));
    }
}

static void emit_with_fetch(emitter *e, const store *s, const lane_loop *loop) {
    fetch_store(e, s, loop);
    if (!loop) {
        emit_store(e, s, TEXT(e, "inside && thread %% %d == 0", e->team));
        return;
    }
    emit_hoisted(e, s->value, loop->binds);
    emit_loop(e, loop);
    emit_store(e, s, "live");
    emit_close(e);
}

/* For a norm or a softmax: a team folds the reducers once, and then its lanes take the row. */
static void emit_by_rows(emitter *e, const store *s, int inner) {
    int64_t share = block_share(e->block, inner);
    const char *place = TEXT(e, "along + u * %d + thread %% %d", e->team, e->team);
    lane_loop loop = {
        .binds = index_bit(inner),
        .count = (int)MIN(ceil_div(share, e->team), MOST_UNROLLED_POINTS),
        .width = 1,
        .define = TEXT(e, "bool live = inside;\n%s", define_share(e, inner, place, "live")),
    };
    open_points(e, s->domain & ~loop.binds);
    if (share <= (int64_t)loop.count * e->team) {
        emit(e, "const int along = 0;");
        emit_with_fetch(e, s, &loop);
    } else {
        fetch_set set = {0};
        fetch_hoisted(e, &set, s->value, loop.binds);
        fetch_now(e, &set);
        emit_hoisted(e, s->value, loop.binds);
        emit(e, "#pragma unroll 1");
        emit_open(e, 0, "for (int along = 0; along < %" PRId64 "; along += %d)", share,
                  loop.count * e->team);
        emit_with_fetch(e, s, &loop);
        emit_close(e);
    }
    emit_close(e);
}

void emit_loops(emitter *e) {
    const block_graph *b = e->block;
    for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
        store_tiling t = tile_store(b, s, e->called);
        e->team = t.team;
        if (t.by_rows) {
            emit_by_rows(e, s, t.inner);
        } else {
            open_points(e, s->domain);
            emit_with_fetch(e, s, NULL);
            emit_close(e);
        }
        if (b->params.at[s->param].role == ROLE_STATE) {
            emit(e, "consumers_barrier();");
        }
    }
}
