// The hand-over between SMs. Each word of an edge has a tag in its low byte, so the reader polls
// the data itself, with no fence and no counter. A tag publishes only its own word.
struct Edge {
    u32 *words;
    u32 tag;
};

FN Edge edge_at(const Consumer &w, int at) {
    const u32 word = w.word(at);
    return {(u32 *)(w.workspace + (word & ~0xffu)), (word & 0xffu) + w.tag_base};
}

FN void put_word(Edge to, i64 offset, u32 payload) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to.words + offset),
                 "r"(payload | to.tag)
                 : "memory");
}

FN void put(Edge to, i64 offset, float value) {
    put_word(to, offset, __float_as_uint(value) & ~0xffu);
}

FN void put(Edge to, i64 offset, int value) {
    put_word(to, offset, (u32)value << 8);
}

FN float payload(const f32 *, u32 word) {
    return __uint_as_float(word & ~0xffu);
}

FN int payload(const i32 *, u32 word) {
    return (int)word >> 8;
}

template <class T, int N> struct Words {
    u32 words[N];

    FN void fetch(Edge from, i64 offset) {
        const u32 *at = from.words + offset;
        if constexpr (N == 1) {
            asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];"
                         : "=r"(words[0])
                         : "l"(at)
                         : "memory");
        } else if constexpr (N == 2) {
            asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];"
                         : "=r"(words[0]), "=r"(words[1])
                         : "l"(at)
                         : "memory");
        } else {
            asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "l"(at)
                         : "memory");
        }
    }

    FN auto get(int at) const {
        return payload((const T *)nullptr, words[at]);
    }
};

// The low byte is 0 once every word has been written.
template <class T, int N, int COUNT> FN u32 staleness(const Words<T, N> (&fetched)[COUNT], Edge e) {
    u32 differences = 0;
#pragma unroll
    for (int i = 0; i < COUNT * N; i++) {
        differences |= fetched[i / N].words[i % N] ^ e.tag;
    }
    return differences;
}

FN bool poll_again(u32 differences) {
    return (differences & 0xffu) && !shared().aborted;
}

// One word by itself, for loads that cannot be fetched ahead.
template <class T> FN auto load_edge(Consumer &w, Edge from, i64 offset) {
    const Stopwatch watch;
    Words<T, 1> word[1];
    do {
        word[0].fetch(from, offset);
    } while (poll_again(staleness(word, from)));
    watch.stop(w.wait_cycles);
    return word[0].get(0);
}
