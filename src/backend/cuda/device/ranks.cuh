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

// The first worker of a rank calls this, once all its workers have reached barrier `count`.
FN void tell_ranks(const launch_args &launch, u32 count) {
    if (lane_id() < RANKS) {
        publish(&launch.controls[lane_id()]->passed[launch.rank], count);
    }
    __syncwarp();
}

FN void wait_for_ranks(const launch_args &launch, u32 count) {
    wait_for_count(&launch.control->passed[min(lane_id(), RANKS - 1)], count);
    __syncwarp();
}
