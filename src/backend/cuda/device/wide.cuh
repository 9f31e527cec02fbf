// The two rings of a wide step. Each is a queue of slots whose size changes from job to job, so
// that a loader can run on into later jobs, across barriers, for as long as the ring has room.
//
//     0            first ring: weights, caches            SPLIT   second ring: edges   RING_BYTES
//     | full | full | filling | filling |     free      | full |    full    |  filling  |
//
// A slot's barriers are the next entry of a circular table. Each lane of a loader remembers where
// one entry's slot lay, and waits for that to be free if the new slot overlaps it.
FN void block_fence() {
    asm volatile("fence.acq_rel.cta;" ::: "memory");
}

struct Queue {
    u32 count = 0;  // The slots so far.
    u32 offset = 0; // Of the next, in its ring.
};

struct Worker : Records {
    // The compiler would work these out again at each use, from registers that are slow to read.
    Shared &own = *(Shared *)__cvta_shared_to_generic(shared().address);
    const u32 lane = __shfl_sync(ALL_LANES, lane_id(), lane_id());
    Queue queues[2];
    u32 load_cycles;

    // This worker's place among those that share a job's tiles.
    FN u32 turn() const {
        const u32 first = word(RECORD_BLOCK);
        return blockIdx.x - first + (blockIdx.x < first ? gridDim.x : 0);
    }

    FN bool trusts() const {
        return !own.aborted;
    }

    // Where warps take a job's tiles in turn, each moves on to the place that the loader tells it.
    FN void seek(int ring, u32 round) {
        volatile u32 &start = own.starts[ring][round % TILES_AHEAD];
        const Stopwatch watch;
        u32 told;
        while (!(told = __shfl_sync(ALL_LANES, start, 0)) &&
               !__any_sync(ALL_LANES, gives_up(own))) {
        }
        watch.stop(load_cycles);
        if (lane == 0) {
            start = 0;
        }
        if (!told) {
            own.lost = 1;
        }
        block_fence();
        queues[ring] = {told >> 24, told & 0xfffff};
    }

    // Ends such a job. If a warp has given up, all start afresh, since those of a wgmma must name
    // the same slot even on garbage.
    FN void rejoin() {
        consumers_barrier();
        if (own.lost) {
            queues[0] = queues[1] = {};
        }
    }
};

// The barrier of a ring's slot number `count`, and the phase that ends with it.
FN bool slot_ended(u64 (&barriers)[RING_ENTRIES], u32 count) {
    return phase_ended(&barriers[count % RING_ENTRIES], count / RING_ENTRIES % 2);
}

struct Loader : Worker {
    const TensorMap *maps;
    int first_record = 0;   // Of its step, among all steps' records.
    int reached = -1;       // What it last saw of the consumers.
    u32 begin = 0, end = 0; // The slot of this lane's entry.
    bool leaving = false;
    u64 policy;

    FN Loader() {
        // What is streamed is read once, so it should not push the edges out of L2.
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    }

    template <class Ready> FN bool wait(Ready ready) {
        jitter();
        while (!__all_sync(ALL_LANES, ready())) {
            if (__any_sync(ALL_LANES, own.finished | own.aborted)) {
                leaving = true;
                return false;
            }
        }
        return true;
    }

    // Waits until the consumers are at this record of the step. What was written before their last
    // barrier can then be read.
    FN bool follow(int record) {
        if (record >= 0 && reached < first_record + record) {
            reached = first_record + record;
            wait([&] { return own.reached >= reached; });
            block_fence();
#if BULK_COPY
            asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
        }
        return !leaving;
    }

    FN bool tell(int ring, u32 round) {
        volatile u32 &start = own.starts[ring][round % TILES_AHEAD];
        if (wait([&] { return !start; }) && lane == 0) {
            start = queues[ring].count << 24 | 1 << 20 | queues[ring].offset;
        }
        __syncwarp();
        return !leaving;
    }

    // Every warp learns where the job ends, in the first of its rounds that has no tile.
    FN void tell_end(int ring, u32 round) {
#pragma unroll 1
        for (int warp = 0; warp < WARPS && tell(ring, round + warp); warp++) {
        }
    }

    // The last slot of this lane's entry.
    FN u32 own_slot(int ring) const {
        return queues[ring].count - 1 - (queues[ring].count - 1 - lane) % RING_ENTRIES;
    }

    // Shared memory must outlive the copies into it.
    FN void drain(int ring, int timeout_ms) const {
        const u64 deadline_ns = now_ns() + timeout_ms * 1000000ull;
        while (!slot_ended(own.full[ring], own_slot(ring)) && now_ns() < deadline_ns) {
        }
        __syncwarp();
    }
};

// Makes the loads that give the value happen, so that L1 has their lines later.
FN void touch(int value) {
    shared().touched = value;
}

// One stream of a job, each slot of which TEAM warps read. At most IN_FLIGHT slots are filled at
// once. That is below RING_ENTRIES, so a warp that has skipped slots cannot mistake an old phase.
template <class Tile, int RING, int SLOT, int SPLIT, int IN_FLIGHT, int TEAM> struct SharedRing {
    static constexpr u32 FIRST = RING ? SPLIT : 0;
    static constexpr u32 BYTES = (RING ? RING_BYTES - SPLIT : SPLIT) / SLOT * SLOT;
    Shared &own;
    Queue &queue;
    u32 held = 0, held_bits = 0; // The entries that this warp has taken, a byte each.
    const bool arrives;
    u64 policy;

    FN explicit SharedRing(Worker &w)
        : own(w.own), queue(w.queues[RING]), arrives(w.lane < WARPS / TEAM) {
        const u32 aligned = (queue.offset + SLOT - 1) / SLOT * SLOT;
        // The shuffle keeps it in a uniform register, as wgmma wants its descriptors.
        queue.offset = __shfl_sync(ALL_LANES, aligned < BYTES ? aligned : 0, 0);
    }

    FN Tile tile() const {
        return {FIRST + queue.offset};
    }

    FN u64 *full() const {
        return &own.full[RING][queue.count % RING_ENTRIES];
    }

    FN void advance() {
        queue.count++;
        queue.offset = queue.offset + SLOT < BYTES ? queue.offset + SLOT : 0;
    }

    FN Tile take(Worker &w) {
        const Stopwatch watch;
        while (!slot_ended(own.full[RING], queue.count) && !gives_up(own)) {
        }
        watch.stop(w.load_cycles);
        jitter();
        const Tile taken = tile();
        held = held << 8 | queue.count % RING_ENTRIES;
        held_bits += 8;
        advance();
        return taken;
    }

    FN void release() {
        held_bits -= 8;
        __syncwarp();
        if (arrives) {
            arrive_at(&own.empty[RING][held >> held_bits & 0xff]);
        }
    }

    // Its conditions are joined with no branch, since a loader's speed is that of its instructions.
    FN bool reserve(Loader &l) {
        const u32 last = l.own_slot(RING), begin = FIRST + queue.offset;
        const bool is_next = last == queue.count - RING_ENTRIES;
        const bool blocks = is_next | (l.begin<begin + SLOT & l.end> begin);
        const bool waits = blocks | last == queue.count - IN_FLIGHT;
        u64 *const barrier = &(blocks ? own.empty : own.full)[RING][l.lane];
        l.begin = is_next ? begin : l.begin;
        l.end = is_next ? begin + SLOT : blocks ? 0 : l.end;
        policy = l.policy;
        return l.wait([&] { return !waits || phase_ended(barrier, last / RING_ENTRIES % 2); });
    }

    FN void expect(u32 bytes) const {
        expect_bytes(full(), bytes);
    }

    template <class... At> FN void copy_box(u32 place, const TensorMap &map, At... at) const {
        copy_by_map<(IN_FLIGHT < RING_ENTRIES - 1)>(tile().offset + place, map, full(), policy,
                                                    at...);
    }

    // Each lane holds the phase open until its copies land, before the one counted arrival.
    FN void copies_issued() const {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(full()))
                     : "memory");
        stores_done();
    }

    FN void stores_done() const {
        proxy_fence();
        __syncwarp();
        if (lane_id() == 0) {
            arrive_at(full());
        }
    }
};
