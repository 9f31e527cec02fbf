/* The product's atom, as the end of body.h. The right operand is packed into panels, which stay in
 * the second cache while all rows pass over them, GEMM_ROWS at a time:
 *
 *     panel 0: word 0 of columns 0 to 63, word 1 of columns 0 to 63, ...
 *     panel 1: word 0 of columns 64 to 127, ...
 */

enum { PANEL = PANEL_VECTORS * LANES, BLOCK_COLUMNS = 2 * GEMM_COLUMNS };
_Static_assert(GEMM_COLUMNS % PANEL == 0, "columns are padded to whole panels");

INLINE float *word_at(const panels *p, int64_t word, int64_t column) {
    return p->at + (column / PANEL * p->words + word) * PANEL + column % PANEL;
}

/* Up to 2 LANES terms of a row, as pairs. */
INLINE vector load_pairs(dtype type, const char *from, int64_t count) {
    if (type == DTYPE_BF16) {
        return count == 2 * LANES ? load_whole(DTYPE_F32, from) : load_bytes(from, 2 * count);
    }
    vector pairs = {0};
    narrow_of(DTYPE_BF16, (const float *)from, (char *)&pairs, (int)count);
    return pairs;
}

/* Pairs are turned as if each were a float. */
INLINE void turn_pairs(const matrix *w, dtype type, int64_t k, int64_t count, float *to) {
    vector square[LANES];
#pragma GCC unroll 16
    for (int j = 0; j < LANES; j++) {
        square[j] = load_pairs(type, element_at(w, type, MIN(j, w->rows - 1), k), count);
    }
    store_turned(square, (count + 1) / 2, (float_rows){to + k / 2 * PANEL, PANEL});
}

static void pack_turned(const matrix *w, const panels *to, int64_t first_k, int64_t first_n) {
    for (int64_t n = 0; n < w->rows; n += LANES) {
        matrix part = *w;
        part.bytes = element_at(w, w->type, n, 0);
        part.rows = MIN(w->rows - n, LANES);
        part.ahead_bytes = w->ahead_bytes ? LANES * w->pitch * bytes_of(w->type) : 0;
        float *out = word_at(to, first_k >> to->pairs, first_n + n);
        if (!to->pairs) {
            turn(&part, (float_rows){out, PANEL});
        }
        for (int64_t k = 0; k < w->columns && to->pairs; k += 2 * LANES) {
            int64_t count = MIN(w->columns - k, 2 * LANES);
            if (w->type != DTYPE_BF16) {
                turn_pairs(&part, DTYPE_F32, k, count, out);
            } else if (count < 2 * LANES) {
                turn_pairs(&part, DTYPE_BF16, k, count, out);
            } else {
                prefetch_square(&part, DTYPE_BF16, 0, k);
                turn_pairs(&part, DTYPE_BF16, k, 2 * LANES, out);
            }
        }
    }
}

INLINE lane_bits half_of_pair(const matrix *w, dtype type, int64_t k, int64_t n) {
    prefetch(element_at(w, type, MIN(k, w->rows - 1), n), w->ahead_bytes);
    vector v = k < w->rows ? load_part(type, element_at(w, type, k, n), w->columns - n) : splat(0);
    return type == DTYPE_BF16 ? (lane_bits)v : round_to_bf16(v);
}

INLINE void pack_of(const matrix *w, dtype type, const panels *to, int64_t first_k,
                    int64_t first_n) {
    for (int64_t k = 0; k < w->rows && to->pairs; k += 2) {
        for (int64_t n = 0; n < w->columns; n += LANES) {
            store_floats(
                word_at(to, (first_k + k) / 2, first_n + n),
                (vector)(half_of_pair(w, type, k, n) >> 16 | half_of_pair(w, type, k + 1, n)));
        }
    }
    for (int64_t k = 0; k < w->rows && !to->pairs; k++) {
        for (int64_t n = 0; n < w->columns; n += LANES) {
            prefetch(element_at(w, type, k, n), w->ahead_bytes);
            store_floats(word_at(to, first_k + k, first_n + n),
                         load_part(type, element_at(w, type, k, n), w->columns - n));
        }
    }
}

static void pack(const matrix *w, bool transposed, const panels *to, int64_t first_k,
                 int64_t first_n) {
    if (transposed) {
        pack_turned(w, to, first_k, first_n);
    } else {
        WITH_CONSTANT_TYPE(w->type, pack_of(w, TYPE, to, first_k, first_n));
    }
}

/* `rows`, `vectors` and `pairs` are constants here, so the sums stay in registers. They start
 * from 0, so that a long sum's error grows only with its steps. */
INLINE void multiply_tile(const gemm_job *job, int64_t row, int64_t column, int rows, int vectors,
                          bool pairs) {
    const char *x = job->x + row * job->x_pitch_bytes;
    const int64_t pitch_bytes = job->x_pitch_bytes;
    const float *panel = word_at(&job->w, 0, column);
    float *out = job->out.at + row * job->out.pitch + column;
    vector sums[GEMM_ROWS * PANEL_VECTORS];
#pragma GCC unroll 32
    for (int i = 0; i < rows * vectors; i++) {
        __builtin_prefetch(out + i / vectors * job->out.pitch + i % vectors * LANES, 1);
        sums[i] = splat(0);
    }
#pragma GCC unroll 2
    for (int64_t k = 0, end = (job->depth + pairs) >> pairs; k < end; k++) {
        /* The next rows may be a matrix that comes from memory. */
        prefetch(x, (rows + (k & 7)) * pitch_bytes + (k & -8) * 4);
#pragma GCC unroll 32
        for (int i = 0; i < rows * vectors; i++) {
            uint32_t word;
            memcpy(&word, x + i / vectors * pitch_bytes + k * 4, sizeof word);
            vector weights = load_floats(panel + k * PANEL + i % vectors * LANES);
            vector factor = (vector)(word + (lane_bits){0});
            sums[i] = pairs ? multiply_pairs(weights, factor, sums[i])
                            : multiply_add(weights, factor, sums[i]);
        }
    }
    const int64_t pitch = job->out.pitch;
    const bool adds = job->adds;
#pragma GCC unroll 32
    for (int i = 0; i < rows * vectors; i++) {
        float *to = out + i / vectors * pitch + i % vectors * LANES;
        store_floats(to, adds ? load_floats(to) + sums[i] : sums[i]);
    }
}

INLINE void multiply_rows(const gemm_job *job, int64_t row, int64_t column, int64_t end, int rows,
                          bool pairs) {
    for (; end - column > PANEL - LANES; column += PANEL) {
        multiply_tile(job, row, column, rows, PANEL_VECTORS, pairs);
    }
    if (PANEL_VECTORS > 2 && end - column > LANES) {
        multiply_tile(job, row, column, rows, 2, pairs);
        column += 2 * LANES;
    }
    if (column < end) {
        multiply_tile(job, row, column, rows, 1, pairs);
    }
}

INLINE void multiply_as(const gemm_job *job, bool pairs) {
    for (int64_t column = 0; column < job->columns; column += BLOCK_COLUMNS) {
        int64_t end = MIN(job->columns, column + BLOCK_COLUMNS);
        int64_t row = 0;
        for (; row + GEMM_ROWS <= job->rows; row += GEMM_ROWS) {
            multiply_rows(job, row, column, end, GEMM_ROWS, pairs);
        }
        for (; row + 2 <= job->rows; row += 2) {
            multiply_rows(job, row, column, end, 2, pairs);
        }
        if (row < job->rows) {
            multiply_rows(job, row, column, end, 1, pairs);
        }
    }
}

static void multiply(const gemm_job *job) {
    if (HAS_PAIRS && job->w.pairs) {
        multiply_as(job, true);
    } else {
        multiply_as(job, false);
    }
}

/* Clears the bits of one field in each word, where that field is a number that is not finite. */
INLINE bool scrub_field(uint32_t *word, int64_t count, uint32_t field, uint32_t exponent) {
    uint32_t found = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, word + i, sizeof bits);
        uint32_t cleared = (bits & exponent) == exponent ? field : 0;
        bits &= ~cleared;
        memcpy(word + i, &bits, sizeof bits);
        found |= cleared;
    }
    return found;
}

static bool scrub(const panels *p, int64_t term, int64_t columns) {
    bool low = p->pairs && term % 2 == 0;
    uint32_t field = !p->pairs ? ~0U : low ? 0xffff : 0xffff0000U;
    bool found = false;
    for (int64_t n = 0; n < columns; n += PANEL) {
        found |= scrub_field((uint32_t *)word_at(p, term >> p->pairs, n), MIN(columns - n, PANEL),
                             field, low ? 0x7f80 : 0x7f800000);
    }
    return found;
}
