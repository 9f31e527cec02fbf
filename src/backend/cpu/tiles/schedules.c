/* The CPU's schedules. One thread has a whole tile, which is sized for the second cache. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "backend/cpu/tiles/kernel.h"
#include "base/util.h"
#include "ir/mugraph.h"
#include "ir/rewrite.h"
#include "ir/runs.h"
#include "tile/lower.h"
#include "tile/normalize.h"

enum {
    TILE_POINTS = 1 << 15,
    /* A step's task takes its whole share at once if it can, so that it computes operands once. */
    TASK_POINTS = 1 << 23,
    LONGEST_WHOLE_SUM = 1 << 15,
    MOST_SCRATCH_BYTES = 64 << 20,
    /* Of a product: the words of a step's terms, and the positions in a step of attention. */
    STEP_WORDS = 384,
    STEP_POSITIONS = 256,
    LONGEST_WHOLE_DEPTH = 1024, /* Of a product inside another reducer's loop. */
    MERGED_ROWS = 256,          /* Below this, further indices may join the rows. */
    /* Of a product with a rounded operand: the outputs that repay its rounding, and the rows that
     * share a read of its matrix from memory. */
    ROUNDED_OUTPUTS = 1024,
    ROUNDED_ROWS = 256,
};

/* A tensor with less than this share of the largest one's bytes shapes no tile. */
static const double LEAST_SHARE = 0.125;

typedef struct {
    const tile_machine *machine;
    arena *arena;
    const cpu_source *source;
    tile_schedule schedule;
    double ns;
} chooser;

/* What the schedules of one block graph need to know. */
typedef struct {
    const cpu_source *source;
    const block_graph *block;
    index_set looped;     /* They have bounds, or a share that is in pieces. */
    index_set single;     /* Their tiles must be one point. */
    index_set multiplied; /* Some product has them. */
    index_set positions;  /* Columns that a later reducer takes, as attention's. */
    index_set nested;     /* Summed inside the loop over positions. */
    bool has_floats;      /* Some product's words are single terms. */
    /* The indices of each value that lies in memory. Those of the loads and stores come last. */
    LIST(index_set) tiles;
    int made_tiles;
    /* The indices that large tensors run along, by their bytes; then the rest, from the inside. */
    int order[MAX_INDICES];
    int count;
} survey;

static const cpu_source *make_source(const block_graph *normal, int rows, const chooser *c) {
    arena *a = c->arena;
    cpu_source *s = ARENA_NEW(a, cpu_source, 1);
    s->source = tile_survey(block_copy(normal, a), rows, a);
    const block_graph *b = s->source.block;
    s->domain = block_domain(b) & ~block_part_indices(b);
    s->reduced = block_reduced(b);
    s->offsets = ARENA_NEW(a, const affine *, b->exprs.count);
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        reducer_facts *f = &s->source.nodes[id];
        if (e->op == OP_LOAD) {
            affine form = expr_affine(b, e->args[0]);
            s->offsets[id] = arena_copy(a, &form, sizeof form);
        }
        f->type = f->right && !atom_find(f->type, c->machine->arch, 1) ? DTYPE_F32 : f->type;
        s->repeats |= op_table[e->op].kind == CLASS_REDUCER ? s->domain & ~e->free : 0;
    }
    s->repeats &= ~s->source.columns;
    s->store_offsets = ARENA_NEW(a, affine, b->stores.count);
    for (int i = 0; i < b->stores.count; i++) {
        s->store_offsets[i] = expr_affine(b, b->stores.at[i].offset);
    }
    FOR_EACH_INDEX(index, s->domain) {
        s->limited |= store_limit(b, b->stores.at, index) ? index_bit(index) : 0;
    }
    return s;
}

static void note_reducer(survey *s, expr_id id, const chooser *c) {
    arena *a = c->arena;
    const block_graph *b = s->block;
    const expr *e = block_expr(b, id);
    const reducer_facts *f = &s->source->source.nodes[id];
    index_set own = index_bit(e->index);
    LIST_PUSH(a, s->tiles, f->weighs ? block_expr(b, f->term)->free | own : 0);
    LIST_PUSH(a, s->tiles, e->free);
    s->looped |= f->bounds.start || f->bounds.limit ? own : 0;
    s->single |= reducer_paged_by(b, e);
    if (c->machine->one_order) {
        s->single |= block_expr(b, f->bounds.start)->free | block_expr(b, f->bounds.limit)->free;
    }
    const expr *term = block_expr(b, f->term);
    if (term->op == OP_MUL) {
        index_set factors[] = {block_expr(b, term->args[0])->free,
                               block_expr(b, term->args[1])->free};
        bool first = block_real_points(b, factors[0]) < block_real_points(b, factors[1]);
        LIST_PUSH(a, s->tiles, factors[!first]);
    }
    if (f->right) {
        s->multiplied |= e->free | own;
        s->positions |= index_bit(f->columns) & ~s->source->domain;
        s->nested |= e->free & ~block_domain(b) & ~block_part_indices(b) ? own : 0;
        s->has_floats |= f->type == DTYPE_F32;
    }
}

typedef struct {
    expr_id offset;
    double bytes;
} access;

static access access_of(const block_graph *b, int param, expr_id offset) {
    const tensor_layout *layout = &b->params.at[param];
    double points = block_real_points(b, block_expr(b, offset)->free);
    return (access){offset, fmin(points, (double)shape_elements(&layout->shape)) *
                                layout_element_bytes(layout)};
}

static void sort_indices(survey *s, const access *all, int count) {
    assert(all); /* There is a store. */
    const access *largest = all;
    for (const access *own = all; own < all + count; own++) {
        largest = own->bytes > largest->bytes ? own : largest;
    }
    double ranks[MAX_INDICES] = {0};
    for (const access *own = all; own < all + count; own++) {
        int fast = expr_fast_index(s->block, own->offset);
        if (fast != NO_INDEX && own->bytes >= largest->bytes * LEAST_SHARE) {
            ranks[fast] += own->bytes;
        }
    }
    FOR_EACH_INDEX(index, s->source->domain | s->source->reduced) {
        int64_t stride = 0;
        expr_stride(s->block, largest->offset, index, &stride);
        if (ranks[index] == 0) {
            ranks[index] = expr_uses(s->block, largest->offset, index)
                               ? -fabs((double)stride) - 1.0 / (index + 1)
                               : -INFINITY;
        }
        int at = s->count++;
        for (; at > 0 && ranks[s->order[at - 1]] <= ranks[index]; at--) {
            s->order[at] = s->order[at - 1];
        }
        s->order[at] = index;
    }
}

static survey survey_block(const block_graph *normal, int rows, const chooser *c) {
    arena *a = c->arena;
    survey s = {.source = make_source(normal, rows, c)};
    const block_graph *b = s.block = s.source->source.block;
    LIST(access) accesses = {0};
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        if (op_table[e->op].kind == CLASS_REDUCER) {
            note_reducer(&s, id, c);
        } else if (e->op == OP_LOAD) {
            LIST_PUSH(a, accesses, access_of(b, e->param, e->args[0]));
        }
    }
    for (const store *own = b->stores.at; own < b->stores.at + b->stores.count; own++) {

        LIST_PUSH(a, accesses, access_of(b, own->param, own->offset));
    }
    s.made_tiles = s.tiles.count;
    for (int i = 0; i < accesses.count; i++) {
        LIST_PUSH(a, s.tiles, block_expr(b, accesses.at[i].offset)->free);
    }
    for (const cut *own = b->cuts; own < b->cuts + b->cut_count; own++) {
        s.looped |= own->cyclic ? index_bit(own->index) : 0;
    }
    s.looped |= s.source->limited;
    sort_indices(&s, accesses.at, accesses.count);
    return s;
}

/* ---- Sizes. In a draft, 0 is a size that is still open. */

/* At most `most`, and such that the share's tiles are about equal. */
static int even_size(const survey *s, int index, int64_t most, int unit) {
    int64_t share = block_share(s->block, index);
    const cut *c = block_cut(s->block, index);
    if (c && c->cyclic && c->parts > 1) {
        share = MIN(share, c->tile);
    }
    unit = most >= 2 * (int64_t)unit ? unit : 1;
    int64_t size = round_up(ceil_div(share, ceil_div(share, MAX(most, 1))), unit);
    return s->single & index_bit(index) ? 1 : (int)MAX(1, MIN(size, share));
}

/* The first `tiles` of the values get at most `points` each. */
static void fill_sizes(const survey *s, int *sizes, int tiles, int points, int first_most) {
    for (int i = 0; i < s->count; i++) {
        int index = s->order[i];
        int64_t room = i ? points : first_most;
        for (int t = 0; t < tiles && !sizes[index]; t++) {
            int64_t left = points;
            FOR_EACH_INDEX(own, s->tiles.at[t]) {
                left /= MAX(sizes[own], 1);
            }
            room = s->tiles.at[t] & index_bit(index) ? MIN(room, left) : room;
        }
        sizes[index] = sizes[index] ? sizes[index] : even_size(s, index, room, STRIP_GROUP);
    }
}

static cpu_kernel *lower(const cpu_source *source, const tile_machine *machine,
                         const tile_schedule *schedule, arena *a) {
    tile_program *p = tile_lower(&source->source, machine, schedule, a);
    cpu_kernel *k = p ? kernel_prepare(source, p, a) : NULL;
    if (k) {
        p->estimate_ns = kernel_estimate_ns(k);
    }
    return k;
}

/* `held` are indices of the stores that stay off the grid. */
static void offer(chooser *c, const survey *s, const int *sizes, index_set held) {
    tile_schedule schedule = {1, .rows = s->source->source.rows, .atom_warps = 1,
                              .swept = NO_INDEX};
    FOR_EACH_INDEX(index, s->source->domain | s->source->reduced) {
        tile_axis *axis = &schedule.axes[index];
        axis_push(axis, sizes[index], IN_REGISTERS);
        bool whole =
            sizes[index] >= block_share(s->block, index) && !(s->looped & index_bit(index));
        axis->kind = !((s->source->reduced | s->looped | held) & index_bit(index)) ? AXIS_GRID
                     : whole                                                       ? AXIS_WHOLE
                                                                                   : AXIS_LOOP;
    }
    arena scratch = {0};
    const cpu_kernel *k = lower(s->source, c->machine, &schedule, &scratch);
    if (k && k->scratch_bytes <= MOST_SCRATCH_BYTES &&
        (!c->source || k->program->estimate_ns < c->ns)) {
        *c = (chooser){c->machine, c->arena, s->source, schedule, k->program->estimate_ns};
    }
    arena_free(&scratch);
}

static void offer_holding(chooser *c, const survey *s, const int *sizes, index_set holdable) {
    index_set held = 0;
    FOR_EACH_INDEX(index, holdable) {
        bool dynamic = tile_is_dynamic(c->machine, index);
        held |= !dynamic && sizes[index] < block_share(s->block, index) ? index_bit(index) : 0;
    }
    offer(c, s, sizes, 0);
    if (held) {
        offer(c, s, sizes, held);
    }
}

/* A step of a loop over a KV cache lies in one page. */
static void size_positions(const survey *s, int *sizes) {
    const block_graph *b = s->block;
    FOR_EACH_INDEX(index, s->looped & s->source->reduced & ~s->single) {
        const cut *c = block_cut(b, index);
        sizes[index] = c && c->cyclic ? c->tile : 0;
        for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
            bool paged = e->op == OP_LOAD && e->free & index_bit(index) && !sizes[index];
            sizes[index] =
                paged ? MIN(b->params.at[e->param].page_length, TILE_POINTS) : sizes[index];
        }
    }
}

/* The first that fits is taken. What is summed has a size that no other index changes. */
static void offer_in_order(chooser *c, const survey *s) {
    for (int longest = LONGEST_WHOLE_SUM; longest > 0 && !c->source; longest /= 1024) {
        for (int points = TASK_POINTS; points > 0 && !c->source; points /= 256) {
            int sizes[MAX_INDICES] = {0};
            size_positions(s, sizes);
            FOR_EACH_INDEX(index, s->source->reduced) {
                int most = s->looped & index_bit(index) ? MIN(longest, STEP_POSITIONS) : longest;
                sizes[index] = sizes[index] ? sizes[index] : even_size(s, index, most, STRIP_GROUP);
            }
            fill_sizes(s, sizes, s->made_tiles, points, points);
            offer_holding(c, s, sizes, s->source->repeats);
        }
    }
}

/* Tiles whose loads stay in the cache, of several shapes; and larger ones, for a matrix that is
 * read only once. */
static void offer_sweeps(chooser *c, const survey *s) {
    static const int mosts[] = {TILE_POINTS, TILE_POINTS, 4096, 512, 64};
    int last[MAX_INDICES] = {0};
    for (int i = !s->source->reduced; i < COUNT_OF(mosts); i++) {
        int sizes[MAX_INDICES] = {0};
        size_positions(s, sizes);
        fill_sizes(s, sizes, i ? s->tiles.count : s->made_tiles, TILE_POINTS, mosts[i]);
        if (!c->source || memcmp(sizes, last, sizeof sizes) != 0) {
            offer_holding(c, s, sizes, s->source->repeats);
        }
        memcpy(last, sizes, sizeof sizes);
    }
}

/* ---- Products */

/* The sizes of what is summed depend on no other choice, so a sum has one order. */
static int product_size(const survey *s, int index, int rows, int outputs) {
    index_set bit = index_bit(index);
    if (index == s->source->source.rows) {
        return even_size(s, index, rows, GEMM_ROWS);
    }
    if (!(s->source->source.columns & bit)) {
        return 1;
    }
    if (bit & s->positions) {
        return even_size(s, index, STEP_POSITIONS, GEMM_COLUMNS);
    }
    if (bit & s->nested) {
        return even_size(s, index, LONGEST_WHOLE_DEPTH, GEMM_COLUMNS);
    }
    if (bit & s->source->reduced) {
        return even_size(s, index, s->has_floats ? STEP_WORDS : 2 * STEP_WORDS, 2 * GEMM_COLUMNS);
    }
    return even_size(s, index, s->positions ? LONGEST_WHOLE_DEPTH : outputs, GEMM_COLUMNS);
}

static void offer_products(chooser *c, const block_graph *b, int rows) {
    static const int shapes[][2] = {{516, 256}, {258, 512}, {96, 256}};
    survey s = survey_block(b, rows, c);
    const tile_source *source = &s.source->source;
    if (!source->columns || (source->columns | s.single) & index_bit(rows)) {
        return;
    }
    int last[MAX_INDICES] = {0};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        int sizes[MAX_INDICES] = {0};
        FOR_EACH_INDEX(index, s.multiplied & ~block_part_indices(b)) {
            sizes[index] = product_size(&s, index, shapes[i][0], shapes[i][1]);
        }
        fill_sizes(&s, sizes, s.tiles.count, 4 * TILE_POINTS, TILE_POINTS);
        if (memcmp(sizes, last, sizeof sizes) != 0) {
            offer_holding(c, &s, sizes, s.source->repeats & ~index_bit(rows));
        }
        memcpy(last, sizes, sizeof sizes);
    }
    int other = find_more_rows(source, c->machine);
    if (other != NO_INDEX && block_share(b, rows) < MERGED_ROWS) {
        offer_products(c, tile_merge(b, other, rows, c->arena), rows);
    }
}

/* A rounded operand needs no packed matrix, and its sums are whole, as in a step of one row. */
static void offer_rounded(chooser *c, const survey *s) {
    const block_graph *b = s->block;
    int sizes[MAX_INDICES] = {0};
    int points = 0;
    size_positions(s, sizes);
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        const expr *term = block_expr(b, e->op == OP_SUM ? e->args[ARG_TERM] : 0);
        for (int i = 0; i < 2 && term->op == OP_MUL; i++) {
            if (takes_rounded(c->machine, b, term->args[i])) {
                sizes[e->index] = even_size(s, e->index, LONGEST_WHOLE_SUM, QBLOCK_COLUMNS);
                FOR_EACH_INDEX(index, e->free & ~block_expr(b, term->args[!i])->free) {
                    sizes[index] = even_size(s, index, ROUNDED_OUTPUTS, GEMM_COLUMNS);
                }
                points = MAX(points, MAX(sizes[e->index], ROUNDED_OUTPUTS) * ROUNDED_ROWS);
            }
        }
    }
    if (points) {
        fill_sizes(s, sizes, s->made_tiles, points, points);
        offer_holding(c, s, sizes, s->source->repeats);
    }
}

const cpu_kernel *kernel_compile(const block_graph *b, const tile_machine *machine, arena *a) {
    chooser c = {machine, .arena = a};
    const block_graph *normal = tile_normalize(b, machine, a);
    survey s = survey_block(normal, NO_INDEX, &c);
    if (!machine->one_order) {
        offer_rounded(&c, &s);
    }
    if (!machine->one_order && !c.source) {
        offer_sweeps(&c, &s);
        FOR_EACH_INDEX(rows, s.source->reduced ? s.source->domain : 0) {
            offer_products(&c, normal, rows);
        }
    }
    offer_in_order(&c, &s);
    if (!c.source) {
        int sizes[MAX_INDICES] = {0};
        fill_sizes(&s, sizes, 0, 1, 1);
        offer(&c, &s, sizes, 0);
    }
    assert(c.source);
    return lower(c.source, machine, &c.schedule, a);
}
