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
    dawdle();
    asm volatile("st.relaxed." SCOPE ".global.u32 [%0], %1;" ::"l"(to.words + offset),
                 "r"(payload | to.tag)
                 : "memory");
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

// From here on, E is an Edge or is Held in a cluster.
template <class E> FN auto put(E to, i64 offset, float value) -> decltype(put_word(to, offset, 0)) {
    put_word(to, offset, __float_as_uint(value) & ~0xffu);
}

template <class E> FN auto put(E to, i64 offset, int value) -> decltype(put_word(to, offset, 0)) {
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

    template <class E> FN void fetch(E from, i64 offset) {
        fetch_words(from, offset, words, N);
    }

    FN auto get(int at) const {
        return payload((const T *)nullptr, words[at]);
    }
};

// The low byte is 0 once every word has been written.
template <class T, int N, int COUNT, class E>
FN u32 staleness(const Words<T, N> (&fetched)[COUNT], E e) {
    u32 differences = 0;
#pragma unroll
    for (int i = 0; i < COUNT * N; i++) {
        differences |= staleness_of(e, fetched[i / N].words[i % N]);
    }
    return differences;
}

FN bool poll_again(u32 differences) {
    dawdle();
    if constexpr (CALLED) {
        return (differences & 0xffu) && !gives_up();
    }
    // A model looks at its abort word while the fetch is under way, and not after it.
    const bool aborted = gives_up();
    return (differences & 0xffu) && !aborted;
}

// Follows stores that all blocks make at about the same time, and then poll. A poll that comes
// before its words costs far more than this wait.
FN void let_stores_land() {
    constexpr u32 CYCLES = 300;
    for (const u32 began = clock(); CALLED && !CLUSTER && (u32)clock() - began < CYCLES;) {
    }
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
