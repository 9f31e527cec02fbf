// Reducers. Each lane accumulates its own terms. `join` takes in another lane's accumulator, and
// `merge` one from memory.
struct Reduce_sum {
    float total = 0;

    FN void add(float term) {
        total += term;
    }

    FN void join(int distance) {
        total += from_partner(total, distance);
    }

    FN void merge(Reduce_sum other) {
        total += other.total;
    }

    FN float result() const {
        return total;
    }
};

// A tree of ir/order.h, for a warp or for one lane alone. `turn` counts this lane's terms.
template <int TERMS, int TEAM> struct Reduce_tree {
    static constexpr int SEGMENTS = TERMS > 7 * 128 ? 8 : (TERMS + 127) / 128, LANES = 32 / TEAM;
    float totals[SEGMENTS][LANES] = {};

    FN void add(float term, int turn) {
        totals[turn / (4 * LANES) % SEGMENTS][turn / 4 % LANES] += term;
    }

    FN float result() {
        float total = 0;
#pragma unroll
        for (float(&own)[LANES] : totals) {
#pragma unroll
            for (int distance = 16; distance; distance /= 2) {
#pragma unroll
                for (int lane = 0; lane < (TEAM > 1 ? 1 : distance); lane++) {
                    own[lane] += TEAM > 1 ? from_partner(own[0], distance) : own[lane + distance];
                }
            }
            total += own[0];
        }
        return total;
    }
};

// For a lane with many terms, whose error in a float would grow with their number.
struct Reduce_long_sum {
    double total = 0;

    FN void add(float term) {
        total += term;
    }

    FN void join(int distance) {
        total += from_partner(total, distance);
    }

    FN void merge(Reduce_long_sum other) {
        total += other.total;
    }

    FN float result() const {
        return (float)total;
    }

    FN Reduce_sum narrowed() const {
        return {(float)total};
    }
};

// A NaN is the largest term, here and in an argmax.
struct Reduce_max {
    float top = -INFINITE;

    FN void add(float term) {
        asm("max.NaN.f32 %0, %1, %2;" : "=f"(top) : "f"(top), "f"(term));
    }

    FN void join(int distance) {
        add(from_partner(top, distance));
    }

    FN void merge(Reduce_max other) {
        add(other.top);
    }

    FN float result() const {
        return top;
    }
};

// As integers, keys order by the term and then by the earlier place.
FN u64 argmax_key(float term, int place) {
    const u32 bits = term == term ? __float_as_uint(term + 0.0f) : 0x7fffffff;
    return (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~(u32)place;
}

struct Reduce_argmax {
    u64 best = 0;
    int chosen = 0;

    FN void offer(u64 key, int value) {
        chosen = key > best ? value : chosen;
        best = max(best, key);
    }

    FN void add(float term, int value, int at) {
        offer(argmax_key(term, at), value);
    }

    FN void join(int distance) {
        offer(from_partner(best, distance), from_partner(chosen, distance));
    }

    FN void merge(Reduce_argmax other) {
        offer(other.best, other.chosen);
    }

    FN int result() const {
        return chosen;
    }
};

constexpr float LOG2_E = 1.44269504f;

// Results below 2^-126 become 0, which saves their scaling.
FN float power_of_two(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// exp of a shifted score.
FN float softmax_weight(float x) {
    return power_of_two(x * LOG2_E);
}

// What exponents are shifted by: never -inf, whose difference from itself is NaN.
FN float softmax_shift(float top) {
    return top == -INFINITE ? 0 : top;
}

// Of a partial result, which is 0 if it has no weight. A whole one is then NaN.
FN float softmax_scale(float total) {
    float reciprocal;
    asm("rcp.approx.f32 %0, %1;" : "=f"(reciprocal) : "f"(total));
    return total == 0 ? 0 : reciprocal;
}

// A real whose exponential, root and reciprocal are one instruction each. They are off by about as
// much as rounding their operand makes them, and flush what is not normal to zero.
struct Quick {
    float value;

    FN Quick(float x) : value(x) {
    }

    FN Quick operator-() const {
        return -value;
    }
};

FN Quick operator+(Quick a, Quick b) {
    return a.value + b.value;
}

FN Quick operator*(Quick a, Quick b) {
    return a.value * b.value;
}

FN Quick operator/(Quick a, Quick b) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b.value));
    return a.value * reciprocal;
}

FN Quick exponential(Quick x) {
    return softmax_weight(x.value);
}

FN Quick square_root(Quick x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x.value));
    return x;
}

struct Reduce_softmax {
    float top = -INFINITE, total = 0, weighted = 0;

    FN void merge(float other_top, float other_total, float other_weighted) {
        const float raised = fmaxf(top, other_top);
        const float own = softmax_weight(top - softmax_shift(raised));
        const float other = softmax_weight(other_top - softmax_shift(raised));
        top = raised;
        total = total * own + other_total * other;
        weighted = weighted * own + other_weighted * other;
    }

    FN void add(float term, float value = 0, int = 0) {
        merge(term, 1, value);
    }

    FN void join(int distance) {
        merge(from_partner(top, distance), from_partner(total, distance),
              from_partner(weighted, distance));
    }

    FN float result() const {
        return weighted * (1 / total);
    }

    FN float partial_result() const {
        return weighted * softmax_scale(total);
    }
};

// The same where the top is known, so that no exponential waits for another.
struct Reduce_softmax_below {
    float top, total = 0, weighted = 0;

    FN void add(float term, float value, int) {
        const float weight = softmax_weight(term - softmax_shift(top));
        total += weight;
        weighted += weight * value;
    }

    FN void join(int distance) {
        total += from_partner(total, distance);
        weighted += from_partner(weighted, distance);
    }

    FN float result() const {
        return weighted * (1 / total);
    }
};

struct Reduce_logsumexp : Reduce_softmax {
    FN float result() const {
        return top + __logf(total);
    }
};
