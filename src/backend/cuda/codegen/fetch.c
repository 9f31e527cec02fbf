/* Issues loads ahead of their use. A thread then pays one trip to L2 for all that it needs, where
 * polling word by word would pay one a word. */
#include <inttypes.h>

#include "backend/cuda/codegen/scope.h"
#include "backend/cuda/codegen/tiling.h"
#include "base/util.h"
#include "ir/expr.h"
#include "ir/runs.h"

/* Loads past this stay where they are used. */
enum { MOST_REGISTERS = 88, WIDEST_BYTES = 16 };

static const tensor_layout *layout_of(const emitter *e, expr_id id) {
    return &e->block->params.at[block_expr(e->block, id)->param];
}

static int element_bytes(const tensor_layout *layout) {
    return layout->role == ROLE_EDGE ? (int)edge_element_bytes(layout)
                                     : dtype_table[layout->type].bytes;
}

static int fetch_width(const emitter *e, const expr *x, const lane_loop *loop) {
    bool neighbours =
        loop && loop->width > 1 &&
        loop->width * dtype_table[e->block->params.at[x->param].type].bytes <= WIDEST_BYTES &&
        e->block->extents[loop->along] % loop->width == 0 &&
        expr_vector_width(e->block, x->args[0], loop->along, loop->width) == loop->width;
    return neighbours ? loop->width : 1;
}

static int terms_width(const emitter *e, expr_id id, int index) {
    expr_id offset = block_expr(e->block, id)->args[0];
    int64_t stride;
    int width = expr_stride(e->block, offset, index, &stride) && stride == 1
                    ? WIDEST_BYTES / dtype_table[layout_of(e, id)->type].bytes
                    : 1;
    for (; width > 1; width /= 2) {
        if (e->block->extents[index] % width == 0 &&
            expr_rest_divisible(e->block, offset, index, width)) {
            return width;
        }
    }
    return 1;
}

static int packets(const emitter *e, const fetch *f) {
    if (f->terms) {
        return (f->loop ? f->count * f->loop->width : 1) * (int)block_points(e->block, f->terms) /
               f->width;
    }
    return f->loop ? f->count * f->loop->width / f->width : 1;
}

static void add_load(emitter *e, fetch_set *set, expr_id id, const lane_loop *loop,
                     index_set terms) {
    const expr *x = block_expr(e->block, id);
    for (int i = 0; i < set->all.count; i++) {
        const lane_loop *other = set->all.at[i].loop;
        if (set->all.at[i].load == id && set->all.at[i].terms == terms &&
            (loop && other ? strcmp(loop->define, other->define) == 0 : loop == other)) {
            return;
        }
    }
    fetch f = {.load = id, .loop = loop, .count = 1, .terms = terms};
    f.width = terms ? terms_width(e, id, index_last(terms)) : fetch_width(e, x, loop);
    if (loop) {
        bool repeats = !terms && loop->period && (x->free & loop->binds) == index_bit(loop->along);
        f.count = repeats ? loop->period : loop->count;
    }
    int packet_bytes = f.width * element_bytes(layout_of(e, id));
    int registers = packets(e, &f) * (int)ceil_div(packet_bytes, 4);
    if (set->registers + registers <= MOST_REGISTERS) {
        set->registers += registers;
        f.name = e->names++;
        /* The scope keeps the fetch, and may outlive the caller's loop. */
        f.loop = loop ? arena_copy(&e->arena, loop, sizeof *loop) : NULL;
        LIST_PUSH(&e->arena, set->all, f);
    }
}

/* Follows the node as emit_value will. `terms` is the index of a short reducer within the loop, and
 * `hidden` has those of loops that cannot be fetched. */
static void collect(emitter *e, fetch_set *set, expr_id id, const lane_loop *loop, index_set terms,
                    index_set hidden) {
    const expr *x = block_expr(e->block, id);
    if (!id || e->given[id]) {
        return;
    }
    hidden &= x->free;
    terms &= x->free & ~hidden;
    loop = loop && x->free & loop->binds & ~hidden & ~terms ? loop : NULL;
    if (!loop && !terms && !hidden && scope_lookup(e, id)) {
        return;
    }
    if (x->op == OP_LOAD) {
        const expr *offset = block_expr(e->block, x->args[0]);
        tensor_role role = layout_of(e, id)->role;
        bool polls = role == ROLE_EDGE && !layout_of(e, id)->fenced;
        if (!hidden && !offset->reads_edge && !offset->reduces && !layout_of(e, id)->format.kind &&
            (role <= ROLE_WEIGHT || polls)) {
            add_load(e, set, id, loop, terms);
            return;
        }
    }
    bool reducer = op_table[x->op].kind == CLASS_REDUCER;
    const lane_loop *own = reducer && !loop && !terms && !hidden ? reducer_loop(e, x) : NULL;
    bool unrolled = reducer && loop && !terms && !hidden && is_short_reducer(e->block, x);
    for (int i = 0; i < ARG_COUNT; i++) {
        if (own) {
            collect(e, set, x->args[i], own, 0, 0);
        } else if (unrolled) {
            collect(e, set, x->args[i], loop, index_bit(x->index), 0);
        } else {
            bool inside = reducer && i != ARG_LIMIT;
            collect(e, set, x->args[i], loop, terms, hidden | (inside ? index_bit(x->index) : 0));
        }
    }
}

void fetch_add(emitter *e, fetch_set *set, expr_id id, const lane_loop *loop) {
    collect(e, set, id, loop, 0, 0);
}

static bool is_edge(const emitter *e, const fetch *f) {
    return layout_of(e, f->load)->role == ROLE_EDGE;
}

static void declare(emitter *e, const fetch_set *set) {
    for (int i = 0; i < set->all.count; i++) {
        const fetch *f = &set->all.at[i];
        emit(e, "%s<%s, %d> got%d[%d];", is_edge(e, f) ? "Words" : "Values",
             element_type(e, block_expr(e->block, f->load)->param), f->width, f->name,
             packets(e, f));
    }
}

static void issue_terms(emitter *e, const fetch *f) {
    const expr *x = block_expr(e->block, f->load);
    int index = index_last(f->terms);
    if (f->loop) {
        emit_loop(e, f->loop);
        e->scope->loop = NULL;
    }
    emit_terms(e, index, f->width);
    emit(e, "got%d[%s * %" PRId64 " + i%d / %d].fetch(p%d, %s);", f->name,
         f->loop ? TEXT(e, "(u * %d + c)", f->loop->width) : "0",
         e->block->extents[index] / f->width, index, f->width, x->param, emit_value(e, x->args[0]));
    emit_close(e);
    if (f->loop) {
        emit_close(e);
    }
}

static void issue(emitter *e, const fetch_set *set, bool edges) {
    for (int i = 0; i < set->all.count; i++) {
        const fetch *f = &set->all.at[i];
        const expr *x = block_expr(e->block, f->load);
        if (is_edge(e, f) != edges) {
            continue;
        }
        if (f->terms) {
            issue_terms(e, f);
            continue;
        }
        if (!f->loop) {
            emit(e, "got%d[0].fetch(p%d, %s);", f->name, x->param, emit_value(e, x->args[0]));
            continue;
        }
        lane_loop *turns = arena_copy(&e->arena, f->loop, sizeof *turns);
        turns->count = f->count;
        turns->width /= f->width;
        emit_loop(e, turns);
        e->scope->loop = NULL;
        emit(e, "got%d[%s].fetch(p%d, %s);", f->name, turns->width == 1 ? "u" : "turn", x->param,
             emit_value(e, x->args[0]));
        emit_close(e);
    }
}

/* The condition for polling again, or NULL if the set has no edge. */
static const char *any_stale(emitter *e, const fetch_set *set) {
    const char *text = NULL;
    for (int i = 0; i < set->all.count; i++) {
        const fetch *f = &set->all.at[i];
        if (is_edge(e, f)) {
            text = TEXT(e, "%s%sstaleness(got%d, p%d)", text ? text : "", text ? " | " : "",
                        f->name, block_expr(e->block, f->load)->param);
        }
    }
    return text ? TEXT(e, "poll_again(%s)", text) : NULL;
}

static void poll(emitter *e, const fetch_set *set, bool issued) {
    const char *stale = any_stale(e, set);
    if (stale) {
        int name = e->names++;
        emit(e, "const Stopwatch watch%d;", name);
        emit_open(e, 0, "while (%s)", issued ? stale : "true");
        issue(e, set, true);
        if (!issued) {
            emit(e, "if (!%s) break;", stale);
        }
        emit_close(e);
        emit(e, "__syncwarp();\nwatch%d.stop(w.wait_cycles);", name);
    }
    for (int i = 0; i < set->all.count; i++) {
        LIST_PUSH(&e->arena, e->scope->fetched, set->all.at[i]);
    }
}

void fetch_issue(emitter *e, const fetch_set *set) {
    declare(e, set);
    issue(e, set, false);
    issue(e, set, true);
}

void fetch_settle(emitter *e, const fetch_set *set) {
    poll(e, set, true);
}

void fetch_now(emitter *e, const fetch_set *set) {
    declare(e, set);
    issue(e, set, false);
    poll(e, set, false);
}
