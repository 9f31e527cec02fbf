// The hand-over within a cluster. An edge stays in the shared memory of the blocks that write it,
// and readers fetch it from there after a barrier. `Map` is generated: for an element's offset it
// gives the rank of its block, and its word in that block.
template <class Map> struct Held {};

template <class Map> FN void put_word(Held<Map>, i64 offset, u32 payload) {
    shared().held[Map::word(offset)] = payload;
}

template <class Map> FN void fetch_words(Held<Map>, i64 offset, u32 *words, int count) {
#pragma unroll
    for (int i = 0; i < count; i++) {
        u32 address;
        asm("mapa.shared::cluster.u32 %0, %1, %2;"
            : "=r"(address)
            : "r"(shared_address(&shared().held[Map::word(offset + i)])),
              "r"(Map::rank(offset + i)));
        asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(words[i]) : "r"(address) : "memory");
    }
}

template <class Map> FN u32 staleness_of(Held<Map>, u32) {
    return 0;
}

// Every warp of every block gets here, since each wait before it is bounded. The last barrier only
// keeps shared memory alive, so it is relaxed: a release would wait for the outputs to reach L2.
FN void cluster_barrier(bool hands_over) {
    __syncwarp();
    if (hands_over) {
        asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
    } else {
        asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    }
    asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
}
