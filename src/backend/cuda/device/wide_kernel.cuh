// The persistent kernel of a wide step. In the source it comes after the generated jobs.
enum { CONSUMER_REGISTERS = 232, LOADER_REGISTERS = 40 };

// The next few records, across a warp's lanes. They are fetched while a barrier is awaited.
struct Window {
    u32 words[RECORDS_AHEAD][RECORD_WORDS / 32];
    int first = -RECORDS_AHEAD;

    FN void fetch(const launch_args &launch, int record) {
        first = record;
#pragma unroll
        for (int i = 0; i < RECORDS_AHEAD * RECORD_WORDS / 32; i++) {
            words[i / (RECORD_WORDS / 32)][i % (RECORD_WORDS / 32)] =
                __ldg(launch.records + (i64)record * RECORD_WORDS + i * 32 + lane_id());
        }
    }

    FN void take(const launch_args &launch, int record, Records &into) {
        if ((u32)(record - first) >= RECORDS_AHEAD) {
            fetch(launch, record);
        }
#pragma unroll
        for (int i = 0; i < RECORDS_AHEAD * RECORD_WORDS / 32; i++) {
            const int own = i / (RECORD_WORDS / 32), word = i % (RECORD_WORDS / 32);
            into.current[word] = record - first == own ? words[own][word] : into.current[word];
        }
    }
};

// A loader reads tables and positions, which the next phase may overwrite. So it must have passed
// the jobs before a barrier, even those in which it had nothing to load.
FN void wait_for_loaders(int record) {
    while (thread_id() == 0 && min(shared().walked[0], shared().walked[1]) < record &&
           !gives_up()) {
    }
    __syncwarp();
}

FN void consume(const launch_args &launch, int first, int end) {
    Worker w;
    Window window;
    window.fetch(launch, first);
    // No step can end before this worker has arrived, so all workers read the same value.
    u32 epoch = *(volatile u32 *)&launch.control->epoch;
    for (int before = 0; begin_step(launch, epoch); before += launch.step_records, epoch++) {
#pragma unroll 1
        for (int record = first; record < end; record++) {
            window.take(launch, record, w);
            const int code = w.word(RECORD_CODE);
            const TaskClock clock(record);
            w.load_cycles = 0;
            if (thread_id() == 0) {
                block_fence();
                shared().reached = before + record;
            }
            if (code >= 0) {
                run_job(w, code);
            } else {
                window.fetch(launch, record + 1 < end ? record + 1 : first);
                wait_for_loaders(before + record);
                run_barrier(launch, code == CODE_ADVANCE && blockIdx.x ? CODE_ARRIVE : code,
                            w.word(RECORD_BLOCK), epoch);
            }
            consumers_barrier();
            clock.stop(launch, record * gridDim.x + blockIdx.x, 0, w.load_cycles);
        }
        if (!launch.loops) {
            break;
        }
    }
    shared().finished = 1;
}

template <int RING> FN void stream(const launch_args &launch) {
    const int first = launch.ranges[RING].first_load, end = launch.ranges[RING].end_load;
    Loader l;
    l.maps = (const TensorMap *)launch.maps;
    l.prefetch(launch, first);
    for (; !l.leaving && first < end && (launch.loops || !l.first_record);
         l.first_record += launch.step_records) {
        // With nothing to load it would run through steps that never come.
        l.wait([&] { return shared().reached + launch.step_records >= l.first_record - 1; });
#pragma unroll 1
        for (int record = first; record < end && !l.leaving; record++) {
            l.advance(launch, record + 1 < end ? record + 1 : first);
            shared().walked[RING] = l.first_record + l.word(JOB_PLACE);
            RING ? load1_job(l, l.word(RECORD_CODE)) : load0_job(l, l.word(RECORD_CODE));
        }
        shared().walked[RING] = l.first_record + launch.step_records;
    }
    shared().walked[RING] = 0x7fffffff;
    l.drain(RING, launch.timeout_ms);
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 128, 1)
    fata_kernel(const __grid_constant__ launch_args launch) {
    if (threadIdx.x < 2 * RING_ENTRIES) {
        barrier_init<1>(&shared().full[threadIdx.x / RING_ENTRIES][threadIdx.x % RING_ENTRIES]);
        barrier_init<WARPS>(
            &shared().empty[threadIdx.x / RING_ENTRIES][threadIdx.x % RING_ENTRIES]);
        shared().starts[threadIdx.x / RING_ENTRIES][threadIdx.x % TILES_AHEAD] = 0;
    } else if (threadIdx.x == CONSUMERS) {
        begin_launch();
        shared().address = shared_address(&shared());
        shared().reached = shared().walked[0] = shared().walked[1] = -1;
        shared().lost = 0;
        shared().step.rows = launch.control->step.rows;
    }
    publish_barriers();
    const int warp = __shfl_sync(ALL_LANES, warp_id(), 0);
    if (warp < WARPS) {
        trade_registers<CONSUMER_REGISTERS, true>();
        consume(launch, launch.ranges->first_task, launch.ranges->end_task);
    } else {
        trade_registers<LOADER_REGISTERS, false>();
        if (warp == WARPS) {
            stream<0>(launch);
        } else if (warp == WARPS + 1) {
            stream<1>(launch);
        } else if (threadIdx.x == CONSUMERS + 64) {
            watch(launch);
        }
    }
}
