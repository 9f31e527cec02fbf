// The hand-over between SMs. Each word of an edge has a tag in its low byte, so the reader polls
// the data itself, with no fence and no counter. A tag publishes only its own word.
struct Edge {
    u32 *words;
    u32 tag;
};

FN Edge edge_at(const Walker &w, int at) {
    const u32 word = w.word(at);
    return {(u32 *)(w.workspace + (word & ~0xffu)), (word & 0xffu) + w.tag_base};
}

FN void put_word(Edge to, i64 offset, u32 payload) {
    jitter();
    asm volatile("st.relaxed." SCOPE ".global.u32 [%0], %1;" ::"l"(to.words + offset),
                 "r"(payload | to.tag)
                 : "memory");
}

// Two words in one store, since each store to a line that is polled waits for its turn.
FN void put_words(Edge to, i64 offset, u32 first, u32 second) {
    jitter();
    asm volatile("st.relaxed." SCOPE ".global.v2.u32 [%0], {%1, %2};" ::"l"(to.words + offset),
                 "r"(first | to.tag), "r"(second | to.tag)
                 : "memory");
}

template <class E> FN void put_words(E to, i64 offset, u32 first, u32 second) {
    put_word(to, offset, first);
    put_word(to, offset + 1, second);
}

FN void fetch_words(Edge from, i64 offset, u32 *words, int count) {
    const u32 *at = from.words + offset;
    if (count == 1) {
        asm volatile("ld.relaxed." SCOPE ".global.u32 %0, [%1];"
                     : "=r"(words[0])
                     : "l"(at)
                     : "memory");
    } else if (count == 2) {
        asm volatile("ld.relaxed." SCOPE ".global.v2.u32 {%0, %1}, [%2];"
                     : "=r"(words[0]), "=r"(words[1])
                     : "l"(at)
                     : "memory");
    } else {
        asm volatile("ld.relaxed." SCOPE ".global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(at)
                     : "memory");
    }
}

FN u32 staleness_of(Edge e, u32 word) {
    return word ^ e.tag;
}

// An edge's element is an i32 of 24 bits, an f32 that is rounded to its top 24 bits, or one of
// these.
struct Split; // All of an f32, in two words.
struct Whole; // All of an f32, in one untagged word of a cluster's shared memory.

// From here on, E is an Edge or is Held in a cluster.
template <class E> FN void put_edge(const i32 *, E to, i64 offset, int value) {
    put_word(to, offset, (u32)value << 8);
}

template <class E> FN void put_edge(const f32 *, E to, i64 offset, float value) {
    put_word(to, offset, __float_as_uint(round_edge(value)));
}

template <class E> FN void put_edge(const Split *, E to, i64 offset, float value) {
    put_words(to, 2 * offset, __float_as_uint(value) & ~0xffu, __float_as_uint(value) << 24);
}

template <class E> FN void put_edge(const Whole *, E to, i64 offset, float value) {
    put_word(to, offset, __float_as_uint(value));
}

FN int payload(const i32 *, const u32 *words, int at) {
    return (int)words[at] >> 8;
}

FN float payload(const f32 *, const u32 *words, int at) {
    return __uint_as_float(words[at] & ~0xffu);
}

FN float payload(const Split *, const u32 *words, int at) {
    return __uint_as_float(words[2 * at] & ~0xffu | words[2 * at + 1] >> 24);
}

FN float payload(const Whole *, const u32 *words, int at) {
    return __uint_as_float(words[at]);
}

template <class T> constexpr int WORDS_OF = 1;
template <> constexpr int WORDS_OF<Split> = 2;

// N neighbours.
template <class T, int N> struct Words {
    static constexpr int COUNT = N * WORDS_OF<T>;
    u32 words[COUNT];

    template <class E> FN void fetch(E from, i64 offset) {
#pragma unroll
        for (int first = 0; first < COUNT; first += 4) {
            fetch_words(from, offset * WORDS_OF<T> + first, words + first, COUNT < 4 ? COUNT : 4);
        }
    }

    FN auto get(int at) const {
        return payload((const T *)nullptr, words, at);
    }
};

// The low byte is 0 once every word has been written.
template <class W, int N, class E> FN u32 staleness(const W (&fetched)[N], E e) {
    u32 differences = 0;
#pragma unroll
    for (int i = 0; i < N * W::COUNT; i++) {
        differences |= staleness_of(e, fetched[i / W::COUNT].words[i % W::COUNT]);
    }
    return differences;
}

FN bool poll_again(u32 differences) {
    jitter();
    if constexpr (CALLED) {
        return (differences & 0xffu) && !gives_up();
    }
    // A model looks at its abort word while the fetch is under way, and not after it.
    const bool aborted = gives_up();
    return (differences & 0xffu) && !aborted;
}

// One word by itself, for loads that cannot be fetched ahead.
template <class T, class E> FN auto load_edge(Walker &w, E from, i64 offset) {
    const Stopwatch watch;
    Words<T, 1> word[1];
    do {
        word[0].fetch(from, offset);
    } while (poll_again(staleness(word, from)));
    watch.stop(w.wait_cycles);
    return word[0].get(0);
}

// N neighbours that a fence has handed over. L1 may keep them.
template <class T, int N> struct Fenced : Words<T, N> {
    FN void fetch(Edge from, i64 offset) {
#pragma unroll
        for (int first = 0; first < 2 * N; first += 4) {
            u32 *const to = this->words + first;
            if constexpr (N == 1) {
                const uint2 got = ((const uint2 *)from.words)[offset];
                to[0] = got.x, to[1] = got.y;
            } else {
                const uint4 got = *(const uint4 *)(from.words + 2 * offset + first);
                to[0] = got.x, to[1] = got.y, to[2] = got.z, to[3] = got.w;
            }
        }
    }
};

FN float load_fenced(Edge from, i64 offset) {
    Fenced<Split, 1> element;
    element.fetch(from, offset);
    return element.get(0);
}
