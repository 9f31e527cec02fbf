/* What one thread interprets tile programs with. */
#ifndef FATA_CPU_TILES_THREAD_H
#define FATA_CPU_TILES_THREAD_H

#include <assert.h>

#include "backend/cpu/tiles/kernel.h"

/* The buffers that follow a kernel's own. */
typedef enum {
    SPARE_OFFSETS,
    SPARE_FIRSTS,
    SPARE_VALUES,
    SPARE_FACTORS,
    SPARE_WEIGHTS,
    SPARE_COUNT
} spare;

/* Each buffer starts a few lines further into the cache's sets than the last. */
enum { SLOT_BYTES = STRIP_POINTS * sizeof(int64_t) + 192 };

typedef struct {
    /* A product's left operand may stay where it lay. */
    const char *at;
    int64_t pitch_bytes;
    bool blank;       /* Sums of a product that has had no step yet. */
    uint64_t made_at; /* Of a factor that is kept; 0 before the first. */
} tile_state;

/* The integers first + step x column + pitch x row. */
typedef struct {
    int64_t first, step, pitch;
} ramp;

/* Where a strip of an array lies, in elements. */
typedef struct {
    int64_t first, pitch, step;
    const affine *rest; /* If not NULL, its atoms that are no ramps come on top. */
    bool rest_along;    /* Some of those vary along the rows. */
    bool rest_both;     /* Some vary both ways. */
} places;

/* A node over the current strip. A ramp, and a load of reals whose offsets are one, get their
 * strip in `buffer` only when that is needed. */
typedef struct {
    strip strip;
    bool is_ramp;
    ramp ramp;
    int param; /* Of such a load, whose offsets are `ramp`. */
    void *buffer;
} node_value;

typedef struct {
    const simd_routines *simd;
    rounded_routine multiply_rounded;
    const cpu_kernel *kernel;
    const block_graph *block;
    char *const *params;
    node_value *values; /* By node. */
    tile_state *states; /* By tile_id. */
    char *slots, *scratch;
    index_set grid;
    span shares[MAX_INDICES];
    /* The current tile of each index, and the place in it. Between operators that is its start. */
    int64_t begin[MAX_INDICES], end[MAX_INDICES], point[MAX_INDICES];
    uint64_t now, moved_at[MAX_INDICES];
    int64_t next_step; /* Of the innermost loop; or its current one, if that is the last. */
    /* No point of the innermost loop's step is masked; or from which value on some are. */
    bool plain;
    int64_t least_limit;
    /* The current strip. */
    const sweep *sweep;
    int rows, count;
} tile_thread;

/* strips.c */
/* Both evaluate the sweep's next strip, and return false if none is left. */
bool sweep_first(tile_thread *t, const sweep *s);
bool sweep_next(tile_thread *t);
/* Likewise for the points of these indices. */
bool points_any(const tile_thread *t, index_set indices);
bool points_next(tile_thread *t, index_set indices);
/* The floats as rows that vary. They are copied to a spare buffer if they must be. */
strip strip_spread(tile_thread *t, strip x, spare buffer);
/* Likewise, and with `fill` wherever the index has reached the integers `limits`. */
strip strip_cut(tile_thread *t, strip x, int index, strip limits, float fill);

/* ramps.c */
/* The integer operator over ramps. It fails unless that gives a ramp too, and may cut the strip. */
bool ramp_apply(tile_thread *t, const expr *e, ramp *out);
strip ramp_spell_out(const tile_thread *t, ramp x, int64_t *out);

/* accesses.c */
places places_of(const tile_thread *t, const affine *offset);
strip load_tensor(const tile_thread *t, int param, const places *at, void *out);
/* Whether the node is a load that still lies in its tensor as rows of neighbours; then also those.
 */
bool load_in_place(const tile_thread *t, expr_id id, matrix *out);
strip load_tile(tile_thread *t, tile_id id, void *out);
void store_strip(tile_thread *t, int number);

/* products.c: each runs one operator. */
void run_stream(tile_thread *t, tile_id id);
void run_convert(tile_thread *t, tile_id id);
void run_mma(tile_thread *t, tile_id id);
void run_scrub(tile_thread *t, tile_id id);

/* few_rows.c: a TILE_REDUCE that has a matrix. */
void run_few_rows(tile_thread *t, tile_id id);

/* reductions.c */
/* Makes the operator's tile from its sweep. Points past its cutoff along the index get `fill`. */
void fill_tile(tile_thread *t, tile_id id, int index, float fill);
/* Each runs one operator. */
void run_carry(tile_thread *t, tile_id id);
void run_map(tile_thread *t, tile_id id);
void run_reduce(tile_thread *t, tile_id id);
void run_weigh(tile_thread *t, tile_id id);
void run_scale(tile_thread *t, tile_id id);
void run_result(tile_thread *t, tile_id id);

static inline const tile_op *op_of(const tile_thread *t, tile_id id) {
    return tile_at(t->kernel->program, id);
}

/* Of a node of the sweep. That of node 0 has no address. */
static inline strip strip_of(const tile_thread *t, expr_id id) {
    node_value *value = &t->values[id];
    if (id && !value->strip.at) {
        ramp x = value->ramp;
        value->strip = value->is_ramp ? ramp_spell_out(t, x, value->buffer)
                                      : load_tensor(t, value->param,
                                                    &(places){x.first, x.pitch, .step = x.step},
                                                    value->buffer);
    }
    return value->strip;
}

static inline void *spare_buffer(const tile_thread *t, spare which) {
    return t->slots + (t->kernel->slots + (int64_t)which) * SLOT_BYTES;
}

static inline int tile_extent(const tile_thread *t, int index) {
    return index == NO_INDEX ? 1 : (int)(t->end[index] - t->begin[index]);
}

static inline int64_t tile_stride(const tile_thread *t, tile_id id, int index) {
    return index == NO_INDEX ? 0 : t->kernel->ops[id].strides[index];
}

/* Of the current point, in elements. */
static inline int64_t tile_place_of(const tile_thread *t, tile_id id) {
    int64_t place = 0;
    for (index_set left = op_of(t, id)->indices; left; left &= left - 1) {
        int index = __builtin_ctzll(left);
        place += (t->point[index] - t->begin[index]) * t->kernel->ops[id].strides[index];
    }
    return place;
}

static inline float *tile_floats(const tile_thread *t, tile_id id) {
    return (float *)(t->scratch + t->kernel->ops[id].offset_bytes);
}

static inline void *tile_words(const tile_thread *t, tile_id id) {
    return t->scratch + t->kernel->ops[id].second_offset_bytes;
}

static inline const float *strip_reals(strip x, int64_t row) {
    return (const float *)x.at + row * x.pitch;
}

static inline int64_t strip_integer(strip x, int64_t row, int64_t column) {
    assert(x.at);
    return ((const int64_t *)x.at)[row * x.pitch + (x.varies ? column : 0)];
}

#endif
