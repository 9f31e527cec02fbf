/* The blocked product, as the end of body.h. A block of the matrix is widened into panels,
 * which stay in the second cache while all rows pass over them, GEMM_ROWS at a time. Every output
 * is one chain of multiply-adds in the order of k, whatever the blocking. */

enum { PANEL = PANEL_VECTORS * LANES };
_Static_assert(GEMM_COLUMNS % PANEL == 0, "a strip is whole panels");

/* The next stretch of `rows` rows, from (row, column) on. */
INLINE void prefetch_rows(const matrix *w, dtype type, int64_t row, int64_t column, int64_t rows) {
    for (int64_t j = 0; j < rows; j++) {
        prefetch(w->bytes, ((row + j) * w->pitch + column) * bytes_of(type));
    }
}

/* LANES columns of a panel, from as many rows of an [N, K] matrix. */
INLINE void pack_square(const matrix *w, dtype type, int64_t n, int64_t k, int64_t left,
                        float *to) {
    vector square[LANES];
#pragma GCC unroll 16
    for (int j = 0; j < LANES; j++) {
        square[j] = load_part(type, element_at(w, type, MIN(n + j, w->rows - 1), k), left);
    }
    transpose(square);
#pragma GCC unroll 16
    for (int64_t j = 0; j < LANES; j++) {
        if (j < left) {
            store_part(to + j * PANEL, square[j], LANES);
        }
    }
}

/* Panels are [depth][PANEL], end to end. Columns past the matrix are filled too, and never kept. */
INLINE void pack_of(const gemm_job *job, dtype type, int64_t first_n, int64_t width,
                    int64_t first_k, int64_t depth) {
    const matrix *w = &job->w;
    for (int64_t n = 0; n < round_up(width, PANEL) && job->transposed; n += LANES) {
        float *to = job->panels + n / PANEL * PANEL * depth + n % PANEL;
        int64_t k = 0;
        for (; k + LANES <= depth; k += LANES) {
            if (k * bytes_of(type) % CACHE_LINE_BYTES == 0) {
                prefetch_rows(w, type, first_n + n + LANES, first_k + k, LANES);
            }
            pack_square(w, type, first_n + n, first_k + k, LANES, to + k * PANEL);
        }
        if (k < depth) {
            pack_square(w, type, first_n + n, first_k + k, depth - k, to + k * PANEL);
        }
    }
    for (int64_t k = 0; k < depth && !job->transposed; k++) {
        for (int64_t n = 0; n < round_up(width, PANEL); n += LANES) {
            vector v = {0};
            if (n < width) {
                prefetch_rows(w, type, first_k + k + LANES, first_n + n, 1);
                v = load_part(type, element_at(w, type, first_k + k, first_n + n), width - n);
            }
            store_part(job->panels + (n / PANEL * depth + k) * PANEL + n % PANEL, v, LANES);
        }
    }
}

static void pack(const gemm_job *job, int64_t n, int64_t width, int64_t k, int64_t depth) {
    if (job->w.type == DTYPE_BF16) {
        pack_of(job, DTYPE_BF16, n, width, k, depth);
    } else if (job->w.type == DTYPE_F16) {
        pack_of(job, DTYPE_F16, n, width, k, depth);
    } else {
        pack_of(job, DTYPE_F32, n, width, k, depth);
    }
}

/* `count` is a constant here, so the sums stay in registers. */
INLINE void multiply_tile(const float *panel, int64_t depth, float_rows x, int count,
                          float_rows out, bool adds) {
    typedef vector unaligned __attribute__((aligned(sizeof(float)), may_alias));
    vector sums[GEMM_ROWS * PANEL_VECTORS];
#pragma GCC unroll 32
    for (int i = 0; i < count * PANEL_VECTORS; i++) {
        const unaligned *row = (unaligned *)(out.at + i / PANEL_VECTORS * out.pitch);
        sums[i] = adds ? row[i % PANEL_VECTORS] : (unaligned){0};
    }
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k++) {
        const unaligned *weights = (const unaligned *)(panel + k * PANEL);
#pragma GCC unroll 32
        for (int i = 0; i < count * PANEL_VECTORS; i++) {
            vector factor = x.at[i / PANEL_VECTORS * x.pitch + k] - (vector){0};
            sums[i] = multiply_add(weights[i % PANEL_VECTORS], factor, sums[i]);
        }
    }
#pragma GCC unroll 32
    for (int i = 0; i < count * PANEL_VECTORS; i++) {
        unaligned *row = (unaligned *)(out.at + i / PANEL_VECTORS * out.pitch);
        row[i % PANEL_VECTORS] = sums[i];
    }
}

static void multiply_panel(const float *panel, int64_t depth, float_rows x, int count,
                           float_rows out, bool adds) {
    if (count == GEMM_ROWS) {
        multiply_tile(panel, depth, x, GEMM_ROWS, out, adds);
        return;
    }
    int r = 0;
    for (; r + 2 <= count; r += 2) {
        multiply_tile(panel, depth, from_row(x, r), 2, from_row(out, r), adds);
    }
    if (r < count) {
        multiply_tile(panel, depth, from_row(x, r), 1, from_row(out, r), adds);
    }
}

static void multiply_last_panel(const float *panel, int64_t depth, float_rows x, int count,
                                float_rows out, bool adds, int64_t width) {
    float whole[GEMM_ROWS * PANEL] = {0};
    for (int64_t r = 0; r < count && adds; r++) {
        memcpy(whole + r * PANEL, out.at + r * out.pitch, sizeof(float) * (size_t)width);
    }
    multiply_panel(panel, depth, x, count, (float_rows){whole, PANEL}, adds);
    for (int64_t r = 0; r < count; r++) {
        memcpy(out.at + r * out.pitch, whole + r * PANEL, sizeof(float) * (size_t)width);
    }
}

static void multiply_block(const gemm_job *job, int64_t first_n, int64_t width, int64_t k,
                           int64_t depth) {
    bool adds = job->adds || k > 0;
    for (int row = 0; row < job->count; row += GEMM_ROWS) {
        int count = MIN(job->count - row, GEMM_ROWS);
        float_rows x = {job->x.at + row * job->x.pitch + k, job->x.pitch};
        for (int64_t n = 0; n < width; n += PANEL) {
            const float *panel = job->panels + n * depth;
            float_rows out = {job->out.at + row * job->out.pitch + first_n + n, job->out.pitch};
            if (n + PANEL <= width) {
                multiply_panel(panel, depth, x, count, out, adds);
            } else {
                multiply_last_panel(panel, depth, x, count, out, adds, width - n);
            }
        }
    }
}

static void gemm(const gemm_job *job) {
    int64_t outputs = job->transposed ? job->w.rows : job->w.columns;
    int64_t terms = job->transposed ? job->w.columns : job->w.rows;
    const int64_t width = GEMM_BLOCK_COLUMNS;
    int64_t blocks = ceil_div(terms, GEMM_BLOCK_DEPTH);
    int64_t depth = round_up(ceil_div(terms, blocks), LANES);
    for (int64_t n = 0; n < outputs; n += width) {
        for (int64_t k = 0; k < terms; k += depth) {
            pack(job, n, MIN(outputs - n, width), k, MIN(terms - k, depth));
            multiply_block(job, n, MIN(outputs - n, width), k, MIN(terms - k, depth));
        }
    }
}
