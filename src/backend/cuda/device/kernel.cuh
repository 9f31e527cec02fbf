// The persistent kernel of a narrow step. In the source it comes after the generated run_task and
// load_task.
FN void run_record(Consumer &w, const launch_args &launch, int record, u32 epoch) {
    const int code = w.word(RECORD_CODE), block = w.word(RECORD_BLOCK);
    const TaskClock clock(record);
    w.wait_cycles = w.load_cycles = 0;
    if (code >= 0) {
        run_task(w, code, block);
    } else {
        run_barrier(launch, code, block, epoch);
    }
    // Scratch is free again, and the plan's clocks count on every thread having ended the task.
    consumers_barrier();
    clock.stop(launch, record, w.wait_cycles, w.load_cycles);
}

FN void consume(const launch_args &launch, int first, int end) {
    Consumer w;
    w.launch = &launch;
    w.workspace = launch.workspace;
    w.prefetch(launch, first);
    // No step can end before this worker has arrived, so all workers read the same value.
    u32 epoch = *(volatile u32 *)&launch.control->epoch;
    while (begin_step(launch, epoch)) {
        w.tag_base = epoch % 2 * TAGS_A_STEP;
        for (int record = first; record < end; record++) {
            w.advance(launch, record + 1 < end ? record + 1 : first);
            run_record(w, launch, record, epoch);
        }
        epoch++;
        if (!launch.loops) {
            break;
        }
    }
    shared().finished = 1;
}

FN void stream(const launch_args &launch, int first, int end) {
    Loader l;
    l.launch = &launch;
    l.workspace = launch.workspace;
    l.prefetch(launch, first);
    // A worker with a routed task cannot end the first step before its loaders have read this.
    const u32 epoch = ROUTED ? *(volatile u32 *)&launch.control->epoch : 0;
    for (; !l.leaving && first < end && (launch.loops || l.step == 0); l.step++) {
        l.tag_base = (epoch + l.step) % 2 * TAGS_A_STEP;
        for (int record = first; record < end && !l.leaving; record++) {
            l.advance(launch, record + 1 < end ? record + 1 : first);
            load_task(l, l.word(RECORD_CODE), l.word(RECORD_BLOCK));
        }
    }
    l.drain(launch.timeout_ms);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fata_kernel(const __grid_constant__ launch_args launch) {
    const record_range range = launch.ranges[blockIdx.x];
    ring_init();
    if (threadIdx.x == 0) {
        begin_launch();
    }
    __syncthreads();
    if (warp_id() < WARPS) {
        consume(launch, range.first_task, range.end_task);
    } else if (warp_id() < WARPS + LOADERS) {
        stream(launch, range.first_load, range.end_load);
    } else if (lane_id() == 0) {
        watch(launch);
    }
}
