/* Moves strips between memory and a sweep. Floats that lie as a strip does are not moved. */
#include "backend/cpu/tiles/thread.h"
#include "base/util.h"

/* With fewer rows, turning squares takes longer than gathering. */
enum { LEAST_TURNED_ROWS = 5 };

typedef struct {
    dtype type;
    char *memory;
    const tensor_layout *coded; /* NULL if it is plain. */
    bool steady;                /* Nothing stores to it while the sweep runs. */
    bool padded;                /* Its rows are whole groups. */
} array;

places places_of(const tile_thread *t, const affine *offset) {
    places at = {.first = offset->constant};
    for (int i = 0; i < offset->count; i++) {
        const expr *atom = block_expr(t->block, offset->terms[i].atom);
        int64_t factor = offset->terms[i].factor;
        if (atom->op == OP_INDEX) {
            at.first += factor * t->point[atom->index];
            at.step += atom->index == t->sweep->inner ? factor : 0;
            at.pitch += atom->index == t->sweep->second ? factor : 0;
            continue;
        }
        const node_value *value = &t->values[offset->terms[i].atom];
        if (value->is_ramp) {
            at.first += factor * value->ramp.first;
            at.step += factor * value->ramp.step;
            at.pitch += factor * value->ramp.pitch;
            continue;
        }
        strip x = value->strip;
        at.rest = offset;
        at.rest_along |= x.varies;
        at.rest_both |= x.varies && x.pitch;
    }
    return at;
}

/* The strip of the rest's atom, if it is no ramp. */
static strip rest_atom(const tile_thread *t, const places *at, int i) {
    expr_id atom = at->rest->terms[i].atom;
    return block_expr(t->block, atom)->op == OP_INDEX || t->values[atom].is_ramp
               ? (strip){0}
               : t->values[atom].strip;
}

/* Where each row begins. Returns false if they all begin alike. */
static bool find_firsts(const tile_thread *t, const places *at, int64_t *restrict firsts) {
    bool differ = at->pitch || at->rest_both;
    for (int row = 0; row < t->rows; row++) {
        firsts[row] = at->first + row * at->pitch;
    }
    for (int i = 0; at->rest && i < at->rest->count; i++) {
        strip x = rest_atom(t, at, i);
        int64_t factor = at->rest->terms[i].factor;
        differ |= x.pitch != 0;
        for (int row = 0; row < t->rows && x.pitch && !x.varies; row++) {
            firsts[row] += factor * strip_integer(x, row, 0);
        }
    }
    return differ;
}

/* The distances from where the row begins. Rows must be asked for in order. */
static const int64_t *find_offsets(const tile_thread *t, const places *at, int row) {
    int64_t *restrict offsets = spare_buffer(t, SPARE_OFFSETS);
    if (row > 0 && !at->rest_both) {
        return offsets;
    }
    int count = t->count;
    for (int64_t i = 0, step = at->step, offset = 0; i < count; i++, offset += step) {
        offsets[i] = offset;
    }
    for (int term = 0; at->rest && term < at->rest->count; term++) {
        strip x = rest_atom(t, at, term);
        int64_t factor = at->rest->terms[term].factor;
        for (int i = 0; i < count && x.varies; i++) {
            offsets[i] += factor * strip_integer(x, row, i);
        }
    }
    return offsets;
}

static void load_elements(const tile_thread *t, const array *from, int64_t first,
                          const int64_t *offsets, int count, void *out) {
    if (dtype_is_integer(from->type)) {
        for (int i = 0; i < count; i++) {
            ((int64_t *)out)[i] = dtype_load_integer(from->type, from->memory, first + offsets[i]);
        }
    } else if (from->coded) {
        for (int i = 0; i < count; i++) {
            ((float *)out)[i] = qblocks_value(from->coded->format, from->memory,
                                              layout_pitch(from->coded), first + offsets[i]);
        }
    } else {
        t->simd->gather(from->type, from->memory, first, offsets, count, out);
    }
}

static matrix matrix_at(const array *from, int64_t first, int64_t pitch, int rows, int columns) {
    return (matrix){from->type, from->memory + first * dtype_table[from->type].bytes, pitch, rows,
                    .columns = columns};
}

/* Rows of neighbours, evenly apart. */
static strip load_rows(const tile_thread *t, const array *from, const places *at, float *out) {
    matrix w = matrix_at(from, at->first, at->pitch, at->pitch ? t->rows : 1, t->count);
    if (from->type == DTYPE_F32 && from->steady && (from->padded || t->count % STRIP_GROUP == 0) &&
        (uintptr_t)w.bytes % sizeof(float) == 0) {
        return (strip){w.bytes, at->pitch, true};
    }
    /* The next strip follows along the rows, or else below them. */
    int inner = t->sweep->inner;
    bool goes_on = t->point[inner] + t->count < t->end[inner] || !at->pitch;
    w.ahead_bytes =
        (goes_on ? t->count : t->rows * at->pitch - (t->point[inner] - t->begin[inner])) *
        dtype_table[from->type].bytes;
    t->simd->widen(&w, (float_rows){out, strip_pitch(t->count)});
    return (strip){out, at->pitch ? strip_pitch(t->count) : 0, true};
}

static strip load_strip(const tile_thread *t, const array *from, const places *at, void *out) {
    bool simple = !at->rest && !from->coded && !dtype_is_integer(from->type);
    bool varies = at->step || at->rest_along;
    int64_t pitch = strip_pitch(t->count);
    if (simple && at->step == 1) {
        return load_rows(t, from, at, out);
    }
    if (simple && !varies && (!at->pitch || at->pitch == 1)) {
        matrix w = matrix_at(from, at->first, 0, 1, at->pitch ? t->rows : 1);
        t->simd->widen(&w, (float_rows){out, 0});
        return (strip){out, at->pitch, false};
    }
    if (simple && at->pitch == 1 && t->rows >= LEAST_TURNED_ROWS) {
        matrix w = matrix_at(from, at->first, at->step, t->count, t->rows);
        t->simd->turn(&w, (float_rows){out, pitch});
        return (strip){out, pitch, true};
    }
    if (simple && varies) {
        matrix w = matrix_at(from, at->first, at->pitch, at->pitch ? t->rows : 1, t->count);
        t->simd->widen_apart(&w, at->step, (float_rows){out, pitch});
        return (strip){out, at->pitch ? pitch : 0, true};
    }
    int64_t *firsts = spare_buffer(t, SPARE_FIRSTS);
    bool has_rows = find_firsts(t, at, firsts);
    int rows = has_rows ? t->rows : 1;
    if (!varies) {
        load_elements(t, from, 0, firsts, rows, out);
        return (strip){out, has_rows, false};
    }
    for (int row = 0; row < rows; row++) {
        float *to = (float *)out + row * pitch;
        if (dtype_is_integer(from->type)) {
            load_elements(t, from, firsts[row], find_offsets(t, at, row), t->count,
                          (int64_t *)out + row * pitch);
        } else if (at->step != 1 || at->rest_along) {
            load_elements(t, from, firsts[row], find_offsets(t, at, row), t->count, to);
        } else if (from->coded) {
            coded_matrix w = {from->coded->format, from->memory, layout_pitch(from->coded)};
            t->simd->decode(&w, firsts[row], t->count, to);
        } else {
            matrix w = matrix_at(from, firsts[row], 0, 1, t->count);
            t->simd->widen(&w, (float_rows){to, 0});
        }
    }
    return (strip){out, has_rows ? pitch : 0, true};
}

strip load_tensor(const tile_thread *t, int param, const places *at, void *out) {
    const tensor_layout *layout = &t->block->params.at[param];
    if (layout->role == ROLE_SCALAR) {
        *(int64_t *)out = (int32_t)(intptr_t)t->params[param];
        return (strip){.at = out};
    }
    array from = {layout->type, t->params[param], layout->format.kind ? layout : NULL,
                  .steady = layout->role != ROLE_STATE};
    return load_strip(t, &from, at, out);
}

bool load_in_place(const tile_thread *t, expr_id id, matrix *out) {
    const node_value *value = &t->values[id];
    if (value->is_ramp || value->strip.at || value->ramp.step != 1 ||
        t->block->params.at[value->param].format.kind) {
        return false;
    }
    array from = {t->block->params.at[value->param].type, .memory = t->params[value->param]};
    *out = matrix_at(&from, value->ramp.first, value->ramp.pitch, t->rows, t->count);
    return true;
}

strip load_tile(tile_thread *t, tile_id id, void *out) {
    bool integer = block_expr(t->block, op_of(t, id)->node)->integer;
    array from = {integer ? DTYPE_I64 : DTYPE_F32, (char *)tile_floats(t, id), NULL, true, true};
    places at = {tile_place_of(t, id), tile_stride(t, id, t->sweep->second),
                 .step = tile_stride(t, id, t->sweep->inner)};
    if (!integer && !at.step && at.pitch <= 1) {
        return (strip){tile_floats(t, id) + at.first, at.pitch, false};
    }
    return load_strip(t, &from, &at, out);
}

static inline void scatter(const char *from, int bytes, char *to, const int64_t *offsets, int count,
                           strip when, int row) {
    const int64_t *wanted = when.varies ? (const int64_t *)when.at + row * when.pitch : NULL;
    for (int64_t i = 0; i < count; i++) {
        if (!wanted || wanted[i]) {
            memcpy(to + offsets[i] * bytes, from + i * bytes, (size_t)bytes);
        }
    }
}

void store_strip(tile_thread *t, int number) {
    const store *s = &t->block->stores.at[number];
    dtype type = t->block->params.at[s->param].type;
    int bytes = dtype_table[type].bytes;
    places at = places_of(t, &t->kernel->source->store_offsets[number]);
    strip when = strip_of(t, s->when);
    matrix w;
    if (at.step == 1 && !at.rest && !when.at && load_in_place(t, s->value, &w) && w.type == type) {
        for (int64_t row = 0; row < t->rows; row++) {
            memcpy(t->params[s->param] + (at.first + row * at.pitch) * bytes,
                   w.bytes + row * w.pitch * bytes, (size_t)t->count * (size_t)bytes);
        }
        return;
    }
    strip x = strip_of(t, s->value);
    x = dtype_is_integer(type) ? x : strip_spread(t, x, SPARE_VALUES);
    int64_t *firsts = spare_buffer(t, SPARE_FIRSTS);
    char *narrowed = spare_buffer(t, SPARE_FACTORS);
    find_firsts(t, &at, firsts);
    bool runs = at.step == 1 && !at.rest_along && !when.varies && !dtype_is_integer(type);
    for (int row = 0; row < t->rows; row++) {
        const int64_t *offsets = runs ? NULL : find_offsets(t, &at, row);
        if (when.at && !when.varies && !strip_integer(when, row, 0)) {
            continue;
        }
        char *to = t->params[s->param] + firsts[row] * bytes;
        for (int i = 0; i < t->count && dtype_is_integer(type); i++) {
            dtype_store_integer(type, narrowed, i, strip_integer(x, row, i));
        }
        if (!dtype_is_integer(type)) {
            t->simd->narrow(type, strip_reals(x, row), runs ? to : narrowed, t->count);
        }
        /* With a constant size, each copy is one move. */
        if (!runs && bytes == 2) {
            scatter(narrowed, 2, to, offsets, t->count, when, row);
        } else if (!runs && bytes == 4) {
            scatter(narrowed, 4, to, offsets, t->count, when, row);
        } else if (!runs) {
            scatter(narrowed, 8, to, offsets, t->count, when, row);
        }
    }
}
