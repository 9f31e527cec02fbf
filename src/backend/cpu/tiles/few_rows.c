/* A sum of products with a matrix that is read as it lies, with no packing: the atom for a few
 * rows, which memory bounds. Rows that pick the same matrix, as the heads of a group or the tokens
 * of an expert do, share its read. No row's bits depend on the others. With a rounded operand it
 * serves for any number of rows. */
#include "backend/cpu/tiles/thread.h"
#include "base/util.h"

enum {
    /* Rows of a wide [K, N] matrix that are read side by side. */
    DEPTH_TILE = 16,
    WIDE_COLUMNS = 512,
    /* Rows that share a read of the matrix must stay in the second cache meanwhile. */
    SHARING_BYTES = 384 << 10,
    LEAST_SHARING = 16,
};

/* The other factor lies along the summed index. It is kept while its indices' tiles stay. */
static tile_id other_factor(tile_thread *t, tile_id id) {
    const tile_op *op = op_of(t, id);
    const sweep *s = &t->kernel->ops[id].sweep;
    bool current = op->from || t->states[id].made_at;
    for (index_set left = op->from ? 0 : s->indices; left; left &= left - 1) {
        current &= t->moved_at[__builtin_ctzll(left)] <= t->states[id].made_at;
    }
    if (!current) {
        fill_tile(t, id, op->index, 0);
        t->states[id].made_at = t->now;
    }
    return op->from ? op->from : id;
}

static int64_t matrix_offset(tile_thread *t, const direct_matrix *m) {
    return places_of(t, t->kernel->source->offsets[m->load]).first;
}

/* Pages lie anywhere, so each step asks for the memory of the next. */
static int64_t distance_ahead(tile_thread *t, const direct_matrix *m) {
    int64_t next = t->point[m->paged] = t->next_step;
    sweep_first(t, &m->address);
    int64_t ahead = matrix_offset(t, m);
    t->point[m->paged] = t->begin[m->paged];
    sweep_first(t, &m->address);
    return next == t->begin[m->paged] ? 0 : ahead - matrix_offset(t, m);
}

static int list_rows(tile_thread *t, tile_id id, tile_id factor, product_row *rows) {
    const tile_op *op = op_of(t, id);
    const direct_matrix *m = t->kernel->ops[id].matrix;
    index_set sharing =
        op->indices & ~m->address.indices & ~index_bit(op->index) & ~index_bit(m->columns);
    int count = 0;
    for (bool more = sweep_first(t, &m->address); more; more = sweep_next(t)) {
        int64_t offset = matrix_offset(t, m);
        do {
            rows[count++] =
                (product_row){tile_floats(t, factor) + tile_place_of(t, factor),
                              tile_floats(t, op->into) + tile_place_of(t, op->into), offset};
        } while (points_next(t, sharing));
    }
    return count;
}

/* Shell's sort, since qsort may allocate. */
static void sort_rows(product_row *rows, int count) {
    for (int gap = count / 2; gap > 0; gap = gap == 2 ? 1 : gap * 5 / 11) {
        for (int i = gap; i < count; i++) {
            product_row own = rows[i];
            int at = i;
            for (; at >= gap && rows[at - gap].matrix > own.matrix; at -= gap) {
                rows[at] = rows[at - gap];
            }
            rows[at] = own;
        }
    }
}

static void multiply_coded(const tile_thread *t, tile_id id, const dot_job *whole) {
    const direct_matrix *m = t->kernel->ops[id].matrix;
    int param = block_expr(t->block, m->load)->param;
    const tensor_layout *layout = &t->block->params.at[param];
    coded_matrix w = {layout->format, t->params[param], layout_pitch(layout)};
    void *scratch = t->scratch + m->decoded_offset_bytes;
    int64_t depth = whole->w.columns;
    const coded_job direct = {w,           whole->rows->matrix, whole->w.rows, depth,
                              whole->rows, whole->count,        whole->adds};
    const bool in_qblocks = direct.offset % QBLOCK_COLUMNS == 0 && m->pitch == w.pitch;
    if (in_qblocks && m->rounded_rows) {
        t->multiply_rounded(&direct, scratch);
        return;
    }
    if (in_qblocks && direct.count == 1 && t->simd->dot_coded) {
        t->simd->dot_coded(&direct);
        return;
    }
    float *decoded = scratch;
    for (dot_job job = *whole; job.first < whole->w.rows; job.first += QBLOCK_ROWS) {
        job.w = (matrix){DTYPE_F32, (const char *)decoded, strip_pitch(depth),
                         MIN(whole->w.rows - job.first, QBLOCK_ROWS), .columns = depth};
        for (int64_t row = 0; row < job.w.rows; row++) {
            t->simd->decode(&w, job.rows->matrix + (job.first + row) * whole->w.pitch, depth,
                            decoded + row * job.w.pitch);
        }
        t->simd->dot_rows(&job);
    }
}

static void multiply_across(const tile_thread *t, const direct_matrix *m, const dot_job *whole) {
    bool wide = t->block->extents[m->columns] > WIDE_COLUMNS || m->paged == NO_INDEX;
    int64_t pitch_bytes = whole->w.pitch * dtype_table[whole->w.type].bytes;
    int64_t depth = wide ? DEPTH_TILE : whole->w.rows;
    for (dot_job job = *whole; job.first < whole->w.rows; job.first += depth) {
        job.w.bytes = whole->w.bytes + job.first * pitch_bytes;
        job.w.rows = MIN(whole->w.rows - job.first, depth);
        job.w.ahead_bytes = wide ? depth * pitch_bytes : job.w.ahead_bytes;
        t->simd->add_rows(&job);
        job.adds = true;
    }
}

void run_few_rows(tile_thread *t, tile_id id) {
    const tile_op *op = op_of(t, id);
    const direct_matrix *m = t->kernel->ops[id].matrix;
    if (!points_any(t, op->indices)) {
        return;
    }
    int param = block_expr(t->block, m->load)->param;
    const tensor_layout *layout = &t->block->params.at[param];
    int64_t bytes = dtype_table[layout->type].bytes;
    int extents[] = {tile_extent(t, m->columns), tile_extent(t, op->index)};
    dot_job job = {{layout->type, NULL, m->pitch, extents[m->across], extents[!m->across],
                    m->paged == NO_INDEX ? STREAM_AHEAD_BYTES : distance_ahead(t, m) * bytes},
                   .adds = !t->states[op->into].blank};
    product_row *rows = (product_row *)(t->scratch + m->rows_offset_bytes);
    int count = list_rows(t, id, other_factor(t, id), rows);
    sort_rows(rows, count);
    int most = MAX(SHARING_BYTES / (int)sizeof(float) / extents[1] / 4 * 4, LEAST_SHARING);
    most = m->rounded_rows ? m->rounded_rows : most;
    for (job.rows = rows; job.rows < rows + count; job.rows += job.count) {
        for (job.count = 1; job.count < most && job.rows + job.count < rows + count &&
                            job.rows[job.count].matrix == job.rows->matrix;) {
            job.count++;
        }
        if (layout->format.kind) {
            multiply_coded(t, id, &job);
            continue;
        }
        job.w.bytes = t->params[param] + job.rows->matrix * bytes;
        if (m->across) {
            multiply_across(t, m, &job);
        } else {
            t->simd->dot_rows(&job);
        }
    }
    t->states[op->into].blank = false;
}
