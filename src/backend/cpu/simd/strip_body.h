/* Operators and reductions over strips, as a part of body.h. */

INLINE vector load_floats(const float *from) {
    return load_whole(DTYPE_F32, from);
}

INLINE void store_floats(float *to, vector v) {
    memcpy(to, &v, sizeof v);
}

INLINE vector splat(float x) {
    return x - (vector){0};
}

/* One row of an operand, a group at a time. Where it does not vary, each group is `same`. */
#define OPEN_ROW(T, name, operand, row)                                     \
    T name##_same[STRIP_GROUP];                                             \
    const T *name##_at = (const T *)(operand).at + (row) * (operand).pitch; \
    const int name##_step = (operand).varies ? STRIP_GROUP : 0;             \
    if (!(operand).varies) {                                                \
        for (int lane = 0; lane < STRIP_GROUP; lane++) {                    \
            name##_same[lane] = *name##_at;                                 \
        }                                                                   \
        name##_at = name##_same;                                            \
    }

/* Runs the statement for each group, with `a_at`, `b_at`, `c_at` and `out` at its start. */
#define EACH_GROUP(arity, ...)                                                  \
    for (int64_t row = 0; row < rows; row++) {                                  \
        OPEN_ROW(T, a, args[0], row)                                            \
        OPEN_ROW(T, b, args[(arity) > 1], row)                                  \
        OPEN_ROW(T, c, args[(arity) > 2 ? 2 : 0], row)                          \
        for (int done = 0; done < count; done += STRIP_GROUP) {                 \
            __VA_ARGS__                                                         \
            a_at += a_step, b_at += b_step, c_at += c_step, out += STRIP_GROUP; \
        }                                                                       \
    }

#define EACH_LANE(formula)                                                   \
    _Pragma("GCC unroll 1") for (int lane = 0; lane < STRIP_GROUP; lane++) { \
        T a = a_at[lane];                                                    \
        T b = b_at[lane];                                                    \
        T c = c_at[lane];                                                    \
        (void)b, (void)c;                                                    \
        out[lane] = formula;                                                 \
    }

#define MAP_CASE(id, name, arity, cost, formula) \
    case OP_##id:                                \
        EACH_GROUP(arity, EACH_LANE(formula))    \
        break;

INLINE float real_at(strip x, int64_t row, int64_t column) {
    return ((const float *)x.at)[row * x.pitch + (x.varies ? column : 0)];
}

static float max(const float *x, int count);

static void leave_to_libm(op_kind op, const strip *args, int rows, int count, float *out) {
    for (int row = 0; row < rows; row++, out += strip_pitch(count)) {
        for (int i = isnan(max(out, count)) ? 0 : count; i < count; i++) {
            if (isnan(out[i])) {
                out[i] = (float)op_apply_real(op, real_at(args[0], row, i),
                                              real_at(args[op == OP_POW], row, i), 0);
            }
        }
    }
}

static void cast_to_reals(const strip *args, int rows, int count, float *restrict out) {
    typedef int64_t T;
    EACH_GROUP(1, EACH_LANE((float)a))
}

static void apply_to_reals(op_kind op, const strip *args, int rows, int count,
                           float *restrict out) {
    typedef float T;
    switch (op) {
        ANY_TYPE_OPS(MAP_CASE)
        REAL_OPS(MAP_CASE)
        ROUNDING_OPS(MAP_CASE)
    default:
        cast_to_reals(args, rows, count, out);
    }
}

static void map_reals(op_kind op, const strip *args, int rows, int count, float *out) {
    apply_to_reals(op, args, rows, count, out);
    if (op == OP_SIN || op == OP_COS || op == OP_POW) {
        leave_to_libm(op, args, rows, count, out);
    }
}

static void cast_to_integers(const strip *args, int rows, int count, int64_t *restrict out) {
    typedef float T;
    EACH_GROUP(1, EACH_LANE(a != a          ? 0
                            : a >= 0x1p63F  ? INT64_MAX
                            : a <= -0x1p63F ? INT64_MIN
                                            : (int64_t)a))
}

/* Doubles divide 31-bit numbers exactly, and a vector at a time. Fails for others. */
INLINE bool divide_small(op_kind op, const int64_t *a, const int64_t *b, int64_t *restrict out) {
    int64_t all = 0;
    for (int lane = 0; lane < STRIP_GROUP; lane++) {
        all |= a[lane] | b[lane] | (b[lane] - 1);
    }
    if (all >> 31) {
        return false;
    }
#pragma GCC unroll 1
    for (int lane = 0; lane < STRIP_GROUP; lane++) {
        int32_t quotient = (int32_t)((double)(int32_t)a[lane] / (int32_t)b[lane]);
        out[lane] = op == OP_QUOTIENT ? quotient : (int32_t)a[lane] - quotient * (int32_t)b[lane];
    }
    return true;
}

#define DIVISION_CASE(id, name, arity, cost, formula)                                       \
    case OP_##id:                                                                           \
        EACH_GROUP(arity, if (!divide_small(OP_##id, a_at, b_at, out)){EACH_LANE(formula)}) \
        break;

static void map_integers(op_kind op, const strip *args, int rows, int count,
                         int64_t *restrict out) {
    typedef int64_t T;
    switch (op) {
        ANY_TYPE_OPS(MAP_CASE)
        INTEGER_OPS(DIVISION_CASE)
        WRAPPING_OPS(MAP_CASE)
    default:
        cast_to_integers(args, rows, count, out);
    }
}

/* ---- Memory */

INLINE void widen_rows_of(const matrix *w, dtype type, float_rows out) {
    for (int64_t row = 0; row < w->rows; row++) {
        const char *from = element_at(w, type, row, 0);
        float *to = out.at + row * out.pitch;
        int64_t ahead_bytes = w->ahead_bytes;
        int64_t count = w->columns;
        for (; count >= LANES; count -= LANES, from += LANES * bytes_of(type), to += LANES) {
            prefetch(from, ahead_bytes);
            store_floats(to, load_whole(type, from));
        }
        if (count) {
            store_floats(to, load_part(type, from, count));
        }
    }
}

static void widen_rows(const matrix *w, float_rows out) {
    WITH_CONSTANT_TYPE(w->type, widen_rows_of(w, TYPE, out));
}

/* LANES rows of `left` elements become as many vectors. Rows past the last repeat it. */
INLINE void load_square(const matrix *w, dtype type, int64_t row, int64_t column, int64_t left,
                        vector *square) {
#pragma GCC unroll 16
    for (int j = 0; j < LANES; j++) {
        square[j] = load_part(type, element_at(w, type, MIN(row + j, w->rows - 1), column), left);
    }
}

INLINE void store_turned(vector *square, int64_t left, float_rows out) {
    transpose(square);
#pragma GCC unroll 16
    for (int64_t j = 0; j < LANES; j++) {
        if (j < left) {
            store_floats(out.at + j * out.pitch, square[j]);
        }
    }
}

INLINE void prefetch_square(const matrix *w, dtype type, int64_t row, int64_t column) {
    for (int64_t j = 0; j < LANES && column * bytes_of(type) % CACHE_LINE_BYTES == 0; j++) {
        prefetch(w->bytes, ((row + j) * w->pitch + column) * bytes_of(type) + w->ahead_bytes);
    }
}

INLINE void turn_of(const matrix *w, dtype type, float_rows out) {
    vector square[LANES];
    for (int64_t row = 0; row < w->rows; row += LANES) {
        int64_t k = 0;
        for (; k + LANES <= w->columns; k += LANES) {
            if (w->ahead_bytes) {
                prefetch_square(w, type, row, k);
            }
            load_square(w, type, row, k, LANES, square);
            store_turned(square, LANES, (float_rows){out.at + k * out.pitch + row, out.pitch});
        }
        if (k < w->columns) {
            load_square(w, type, row, k, w->columns - k, square);
            store_turned(square, w->columns - k,
                         (float_rows){out.at + k * out.pitch + row, out.pitch});
        }
    }
}

static void turn(const matrix *w, float_rows out) {
    WITH_CONSTANT_TYPE(w->type, turn_of(w, TYPE, out));
}

INLINE void gather_of(dtype type, const char *memory, int64_t first, const int64_t *offsets,
                      int count, float *to) {
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t apart = count - i < LANES;
        for (int lane = 0; lane < LANES; lane++) {
            apart |= offsets[i + lane] - offsets[i] - lane;
        }
        char elements[sizeof(vector)] = {0};
        for (int lane = 0; apart && lane < MIN(LANES, count - i); lane++) {
            memcpy(elements + lane * bytes_of(type),
                   memory + (first + offsets[i + lane]) * bytes_of(type), (size_t)bytes_of(type));
        }
        store_floats(
            to + i,
            load_whole(type, apart ? elements : memory + (first + offsets[i]) * bytes_of(type)));
    }
}

static void gather(dtype type, const char *memory, int64_t first, const int64_t *offsets, int count,
                   float *to) {
    WITH_CONSTANT_TYPE(type, gather_of(TYPE, memory, first, offsets, count, to));
}

/* Elements are widened a run later than they are picked, so that their stores have ended. */
INLINE void pick_apart(dtype type, const char *from, int64_t step, int64_t count,
                       float *restrict to) {
    enum { HALVES = 256 };
    for (int64_t i = 0; i < count && type == DTYPE_F32; i++) {
        float x;
        memcpy(&x, from + i * step * 4, sizeof x);
        to[i] = x;
    }
    for (int64_t first = 0; first < count && type != DTYPE_F32; first += HALVES) {
        uint16_t halves[HALVES];
        int64_t own = MIN(count - first, HALVES);
        for (int64_t i = 0; i < own; i++) {
            uint16_t x;
            memcpy(&x, from + (first + i) * step * 2, sizeof x);
            halves[i] = x;
        }
        widen_rows_of(&(matrix){type, (const char *)halves, .rows = 1, .columns = own}, type,
                      (float_rows){to + first, 0});
    }
}

/* Pairs are common, and vectorise with their step as a constant. */
static void widen_apart(const matrix *w, int64_t step, float_rows out) {
    for (int64_t row = 0; row < w->rows; row++) {
        const char *from = element_at(w, w->type, row, 0);
        float *to = out.at + row * out.pitch;
        if (step == 2) {
            WITH_CONSTANT_TYPE(w->type, pick_apart(TYPE, from, 2, w->columns, to));
        } else {
            WITH_CONSTANT_TYPE(w->type, pick_apart(TYPE, from, step, w->columns, to));
        }
    }
}

INLINE void store_whole(dtype type, char *to, const float *from) {
    if (type == DTYPE_F32) {
        memcpy(to, from, sizeof(vector));
    } else if (type == DTYPE_F16) {
        store_f16(to, load_floats(from));
    } else {
        store_bf16(to, load_floats(from));
    }
}

INLINE void narrow_of(dtype type, const float *from, char *to, int count) {
    for (; count >= LANES; count -= LANES, from += LANES, to += LANES * bytes_of(type)) {
        store_whole(type, to, from);
    }
    if (count) {
        vector last = {0};
        store_whole(type, (char *)&last, from);
        store_bytes(to, last, count * bytes_of(type));
    }
}

static void narrow(dtype type, const float *from, char *to, int count) {
    WITH_CONSTANT_TYPE(type, narrow_of(TYPE, from, to, count));
}

/* ---- Reductions */

/* Lanes from `count` on become +0. */
INLINE vector first_lanes(vector v, int64_t count) {
    static const uint32_t numbers[STRIP_GROUP] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                  8, 9, 10, 11, 12, 13, 14, 15};
    lane_bits lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return (vector)((lane_bits)v & (lane_bits)(lanes < (uint32_t)count));
}

INLINE vector add_term(vector sum, const float *x, const float *y, int64_t at, int64_t count) {
    vector a = load_floats(x + at);
    vector b = y ? load_floats(y + at) : a;
    if (count < LANES) {
        a = first_lanes(a, count);
        b = first_lanes(b, count);
    }
    return y ? multiply_add(a, b, sum) : sum + a;
}

/* Trailing zeros change no bit. */
INLINE float dot(const float *x, const float *y, int count) {
    vector sums[4] = {0};
    int64_t at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES) {
        for (int i = 0; i < 4; i++) {
            sums[i] = add_term(sums[i], x, y, at + i * LANES, LANES);
        }
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++, at += LANES) {
        sums[i] = at < count ? add_term(sums[i], x, y, at, count - at) : sums[i];
    }
    return add_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static void sum_rows(strip x, strip y, int rows, int count, double *into) {
    for (int64_t row = 0; row < rows; row++) {
        const float *a = (const float *)x.at + row * x.pitch;
        into[row] +=
            y.at ? dot(a, (const float *)y.at + row * y.pitch, count) : dot(a, NULL, count);
    }
}

static void sum_columns(strip x, strip y, int rows, int count, double *into) {

    static const float one = 1;
    y = y.at ? y : (strip){&one, 0, false};
    for (int64_t at = 0; at < count; at += LANES) {
        for (int64_t first = 0; first < rows; first += STRIP_GROUP) {
            vector sum = {0};
            for (int64_t row = first; row < MIN(first + STRIP_GROUP, rows); row++) {
                const float *factor = (const float *)y.at + row * y.pitch;
                sum = multiply_add(load_floats((const float *)x.at + row * x.pitch + at),
                                   y.varies ? load_floats(factor + at) : splat(*factor), sum);
            }
#pragma GCC unroll 1
            for (int lane = 0; lane < LANES; lane++) {
                into[at + lane] += sum[lane];
            }
        }
    }
}

static void sum_short_rows(strip x, strip y, int rows, int count, double *into) {
    for (int64_t row = 0; row < rows; row++) {
        vector sum = {0};
        for (int64_t i = 0; i < count; i++) {
            sum =
                multiply_add(splat(real_at(x, row, i)), splat(y.at ? real_at(y, row, i) : 1), sum);
        }
        into[row] += sum[0];
    }
}

static inline float larger(float x, float top) {
    return op_tops(x, top) ? x : top;
}

/* The lanes keep their largest numbers, and apart from those whether they have seen a NaN. */
static float max(const float *x, int count) {
    vector tops = splat(-INFINITY);
    lane_bits unordered = {0};
    float top = -INFINITY;
    for (int i = 0; i < count && count >= LANES; i += LANES) {
        vector v = load_floats(x + MIN(i, count - LANES));
        tops = max_each(v, tops);
        unordered |= find_nans(v);
    }
    for (int i = 0; i < count && count < LANES; i++) {
        top = larger(x[i], top);
    }
    return count < LANES ? top : add_lanes((vector)unordered) != 0 ? NAN : max_lanes(tops);
}

static void max_columns(strip x, int rows, int count, float *restrict into) {
    for (int64_t row = 0; row < rows; row++) {
        const float *terms = (const float *)x.at + row * x.pitch;
        for (int i = 0; i < count; i++) {
            into[i] = larger(terms[i], into[i]);
        }
    }
}

static float weigh(float *x, float shift, float factor, int count) {
    for (float *group = x; group < x + count; group += STRIP_GROUP) {
#pragma GCC unroll 1
        for (int lane = 0; lane < STRIP_GROUP; lane++) {
            group[lane] = exp_inline((group[lane] - shift) * factor, LEAST_WEIGHT_EXPONENT);
        }
    }
    return dot(x, NULL, count);
}
