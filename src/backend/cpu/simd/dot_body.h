/* The atom for a few rows, as a part of body.h. `count` and `type` are constants in its blocks, so
 * the sums stay in registers. */

enum { WEIGHT_BLOCK = 4 };

typedef struct {
    vector at[ROW_BLOCK][WEIGHT_BLOCK];
} accumulators;

INLINE void dot_step(const char *const *weights, dtype type, const product_row *x, int count,
                     int64_t k, int64_t left, accumulators *sums) {
    for (int j = 0; j < WEIGHT_BLOCK; j++) {
        vector weight = load_part(type, weights[j] + k * bytes_of(type), left);
        for (int r = 0; r < count; r++) {
            vector value = load_part(DTYPE_F32, x[r].x + k, left);
            sums->at[r][j] = multiply_add(weight, value, sums->at[r][j]);
        }
    }
}

/* The rows of a block lie far apart, so each is one stream for the hardware's prefetcher. */
INLINE void dot_block(const dot_job *job, dtype type, int64_t row, const product_row *x,
                      int count) {
    const matrix *w = &job->w;
    const int64_t apart = ceil_div(w->rows, WEIGHT_BLOCK);
    accumulators sums = {0};
    const char *weights[WEIGHT_BLOCK];
    for (int j = 0; j < WEIGHT_BLOCK; j++) {
        weights[j] = element_at(w, type, MIN(row + j * apart, w->rows - 1), 0);
    }
    int64_t k = 0;
    for (; k + LANES <= w->columns; k += LANES) {
        for (int j = 0; j < WEIGHT_BLOCK; j++) {
            prefetch(weights[j] + k * bytes_of(type), w->ahead_bytes);
        }
        dot_step(weights, type, x, count, k, LANES, &sums);
    }
    if (k < w->columns) {
        dot_step(weights, type, x, count, k, w->columns - k, &sums);
    }
    for (int r = 0; r < count; r++) {
        for (int j = 0; j < WEIGHT_BLOCK; j++) {
            float sum = add_lanes(sums.at[r][j]);
            if (row + j * apart < w->rows) {
                float *to = x[r].out + job->first + row + j * apart;
                *to = job->adds ? *to + sum : sum;
            }
        }
    }
}

INLINE void add_block(const dot_job *job, dtype type, int64_t column, int64_t left,
                      const product_row *x, int count) {
    const matrix *w = &job->w;
    accumulators sums = {0};
    for (int64_t row = 0; row < w->rows; row++) {
        for (int64_t j = 0; j < WEIGHT_BLOCK && j * LANES < left; j++) {
            const char *from = element_at(w, type, row, column + j * LANES);
            vector weight = load_part(type, from, left - j * LANES);
            prefetch(from, w->ahead_bytes);
            for (int r = 0; r < count; r++) {
                sums.at[r][j] =
                    multiply_add(weight, splat(x[r].x[job->first + row]), sums.at[r][j]);
            }
        }
    }
    const bool adds = job->adds;
    for (int r = 0; r < count; r++) {
        float *to = x[r].out + column;
        for (int64_t j = 0; j < WEIGHT_BLOCK && j * LANES < left; j++, to += LANES) {
            vector before = adds ? load_part(DTYPE_F32, to, left - j * LANES) : splat(0);
            store_part(to, before + sums.at[r][j], left - j * LANES);
        }
    }
}

INLINE void dot_rows_of(const dot_job *job, dtype type) {
    for (int64_t row = 0; row < ceil_div(job->w.rows, WEIGHT_BLOCK); row++) {
        int r = 0;
        for (; r + ROW_BLOCK <= job->count; r += ROW_BLOCK) {
            dot_block(job, type, row, job->rows + r, ROW_BLOCK);
        }
        for (; ROW_BLOCK > 2 && r + 2 <= job->count; r += 2) {
            dot_block(job, type, row, job->rows + r, 2);
        }
        if (r < job->count) {
            dot_block(job, type, row, job->rows + r, 1);
        }
    }
}

INLINE void add_rows_of(const dot_job *job, dtype type) {
    const int64_t width = (int64_t)WEIGHT_BLOCK * LANES;
    for (int64_t column = 0; column < job->w.columns; column += width) {
        int64_t left = job->w.columns - column;
        int r = 0;
        for (; left >= width && r + ROW_BLOCK <= job->count; r += ROW_BLOCK) {
            add_block(job, type, column, width, job->rows + r, ROW_BLOCK);
        }
        for (; ROW_BLOCK > 2 && left >= width && r + 2 <= job->count; r += 2) {
            add_block(job, type, column, width, job->rows + r, 2);
        }
        for (; left >= width && r < job->count; r++) {
            add_block(job, type, column, width, job->rows + r, 1);
        }
        for (; r < job->count; r++) {
            add_block(job, type, column, left, job->rows + r, 1);
        }
    }
}

static void dot_rows(const dot_job *job) {
    WITH_CONSTANT_TYPE(job->w.type, dot_rows_of(job, TYPE));
}

static void add_rows(const dot_job *job) {
    WITH_CONSTANT_TYPE(job->w.type, add_rows_of(job, TYPE));
}
