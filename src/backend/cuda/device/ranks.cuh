// Tensor parallelism. Each rank has its own workspace and control block, and reads only those. It
// writes to its peers' with plain stores, since not every link has atomics.

// An edge that other ranks read. Its words go to every rank's workspace as soon as they are made.
struct SharedEdge : Edge {
    const launch_args *launch;
};

FN SharedEdge shared_edge_at(const Walker &w, int at) {
    return {edge_at(w, at), w.launch};
}

FN void put_word(SharedEdge to, i64 offset, u32 payload) {
    const i64 bytes = (char *)to.words - to.launch->workspace;
#pragma unroll
    for (int rank = 0; rank < RANKS; rank++) {
        put_word(Edge{(u32 *)(to.launch->workspaces[rank] + bytes), to.tag}, offset, payload);
    }
}
