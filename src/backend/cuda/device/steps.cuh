// What leads from one step to the next, and the watchdog.
//
// A step ends at a barrier of all workers of all ranks. One worker then publishes the next step's
// descriptor, and the others acquire it. So all that a step wrote is visible to the next.
enum {
    // Cards that drive a display stop a kernel that runs much longer.
    LAUNCH_LIMIT_MS = 100,
    WATCHDOG_NAP_NS = 400,
    NAPS_BETWEEN_CHECKS = 64,
    STEP_WORDS = sizeof(step_state) / sizeof(int),
    OUTPUTS_A_LANE = (STEP_OUTPUTS + 31) / 32,
};

FN control_block *control_of(const launch_args &launch, int rank) {
    return RANKS > 1 ? launch.controls[rank] : launch.control;
}

// A lane has every 32nd output. Its loads come first, so that they overlap.
FN void publish_step(const launch_args &launch, u32 epoch) {
    step_state *step = current_step(launch);
    const int lane = lane_id();
    const bool failed = *(volatile u32 *)&launch.control->fault;
    const int steps_left = step->steps_left - 1;
    if (sampled_outputs(launch) && !failed) {
#pragma unroll 1
        for (int output = lane; output < STEP_OUTPUTS; output += 32) {
            sampler_count(&launch.sampler, step, output, launch.control->drawn);
        }
        if (lane == 0) {
            launch.control->samplers = 0;
        }
    }
    __syncwarp();
    int tokens[OUTPUTS_A_LANE], goes_on = 0;
#pragma unroll
    for (int i = 0; i < OUTPUTS_A_LANE; i++) {
        const int output = i * 32 + lane;
        tokens[i] = STEP_IDLE;
        if (output < STEP_OUTPUTS && launch.next_tokens && step->remaining[output]) {
            const int best = load_state(launch.next_tokens, output);
            const bool sampled = launch.sampler.logits && step->source[output] != STEP_ARGMAX;
            tokens[i] = sampler_vet(&launch.sampler, output, best,
                                    sampled ? load_state(launch.control->drawn, output) : best);
        }
    }
    // After a time-out, other workers of a wide step may still be reading these rows.
#pragma unroll
    for (int i = 0; i < OUTPUTS_A_LANE; i++) {
        if (i * 32 + lane < STEP_OUTPUTS && launch.next_tokens && !(WIDE && failed)) {
            goes_on |= step_advance(step, i * 32 + lane, tokens[i]);
        }
    }
    const bool stops = !__any_sync(ALL_LANES, goes_on) || shared().host_wants_stop || failed;
    if (lane == 0) {
        step->steps_left = stops ? 0 : steps_left;
    }
    __syncwarp();
#pragma unroll
    for (int rank = WIDE; rank < RANKS; rank++) {
        // Where a run stops, only its first word matters.
        for (int i = lane_id(); i < (WIDE && stops ? 1 : STEP_WORDS); i += 32) {
            ((int *)&control_of(launch, rank)->step)[i] = ((int *)step)[i];
        }
    }
    __syncwarp();
    if (RANKS > 1 ? lane < RANKS : lane == 0) {
        publish(&control_of(launch, lane)->epoch, epoch + 1);
    }
    // After the release, which would otherwise wait for the trip to the host.
    const bool posts = !__any_sync(ALL_LANES, failed);
    volatile int *posted = mailbox_tokens(launch.host, STEP_OUTPUTS, steps_left);
#pragma unroll
    for (int i = 0; i < OUTPUTS_A_LANE; i++) {
        if (posts && i * 32 + lane < STEP_OUTPUTS) {
            posted[i * 32 + lane] = tokens[i];
        }
    }
}

#if RANKS > 1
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
#endif

FN void run_barrier(const launch_args &launch, int code, int ordinal, u32 epoch) {
    if (const int count = code == CODE_FENCE || code == CODE_PHASE ? 0 : sampled_outputs(launch)) {
        run_sampler(launch, count);
    }
    if (warp_id() != 0) {
        return;
    }
    if (lane_id() == 0) {
        arrive(&launch.control->arrivals);
    }
    if (code != CODE_ARRIVE) {
        wait_for_count(&launch.control->arrivals,
                       (epoch * launch.barriers + ordinal + 1) * gridDim.x);
        __syncwarp();
    }
#if RANKS > 1
    if (code == CODE_PHASE) {
        return;
    }
    if (blockIdx.x == 0) {
        tell_ranks(launch, epoch * launch.barriers + ordinal + 1);
    }
    if (code == CODE_ADVANCE && launch.rank > 0) {
        // A launch that comes next reads the epoch as it starts.
        wait_for_count(&launch.control->epoch, epoch + !launch.loops);
        return;
    }
    if (code != CODE_ARRIVE) {
        wait_for_ranks(launch, epoch * launch.barriers + ordinal + 1);
    }
#endif
    if (code == CODE_ADVANCE) {
        publish_step(launch, epoch);
    }
}

// A warp copies what the worker keeps of the descriptor.
FN void fetch_step(const launch_args &launch) {
    constexpr int WORDS = WIDE ? 1 : STEP_WORDS;
    int words[(WORDS + 31) / 32];
#pragma unroll
    for (int i = 0; i * 32 < WORDS; i++) {
        words[i] =
            load_state((const int *)&launch.control->step, min(i * 32 + lane_id(), WORDS - 1));
    }
#pragma unroll
    for (int i = 0; i * 32 < WORDS; i++) {
        ((int *)&shared().step)[min(i * 32 + lane_id(), WORDS - 1)] = words[i];
    }
}

// Returns whether there is a step to run.
FN bool begin_step(const launch_args &launch, u32 epoch) {
    int &steps_left = shared().step.steps_left;
    if (warp_id() == 0) {
        wait_for_count(&launch.control->epoch, epoch);
        fetch_step(launch);
        __syncwarp();
        __threadfence_block();
        if (lane_id() == 0 && shared().aborted) {
            steps_left = 0;
        } else if (lane_id() == 0 && steps_left > 0) {
            shared().steps_begun = shared().steps_begun + 1;
        }
    }
    consumers_barrier();
    const bool runs = steps_left > 0;
    // A worker with no task could otherwise publish the next step under a slow warp.
    consumers_barrier();
    return runs;
}

// Times one record. Without PROFILE nothing is left of it.
struct TaskClock {
    const u64 begin_ns = PROFILE ? now_ns() : 0;
    const Stopwatch watch;

    FN explicit TaskClock(int record) {
        if (threadIdx.x == 0) {
            shared().record = record;
        }
    }

    FN void stop(const launch_args &launch, int place, u32 wait_cycles, u32 load_cycles) const {
        if (PROFILE && threadIdx.x == 0) {
            u32 cycles = 0;
            watch.stop(cycles);
            launch.clocks[place] = {begin_ns, now_ns(), cycles, wait_cycles, load_cycles, 0};
        }
    }
};

// One thread calls this, before any other looks.
FN void begin_launch() {
    shared().steps_begun = shared().aborted = shared().finished = shared().host_wants_stop = 0;
    shared().record = -1;
}

// Keeps clocks and the host's memory out of every other wait.
FN void watch(const launch_args &launch) {
    const u64 launched_ns = now_ns();
    u64 moved_ns = launched_ns;
    int record = -1, step = -1;
    for (u32 naps = 1; !shared().finished; naps++) {
        __nanosleep(WATCHDOG_NAP_NS);
        if (naps % NAPS_BETWEEN_CHECKS != 0) {
            continue;
        }
        const u64 ns = now_ns();
        if (record != shared().record || step != shared().steps_begun) {
            record = shared().record, step = shared().steps_begun, moved_ns = ns;
        }
        if ((i64)(ns - moved_ns) > launch.timeout_ms * 1000000ll ||
            *(volatile u32 *)&launch.control->fault) {
            // The stages that were queued behind this launch see the fault too.
            atomicCAS(&launch.control->stuck[blockIdx.x], 0, record + 1);
#pragma unroll
            for (int rank = 0; rank < RANKS; rank++) {
                *(volatile u32 *)&control_of(launch, rank)->fault = 1;
            }
            *(volatile int *)&launch.host->fault = 1;
            // Whoever sees this worker arrive on garbage must also see the fault.
            RANKS > 1 ? __threadfence_system() : __threadfence();
            shared().aborted = 1;
            return;
        }
        if (blockIdx.x == 0 && launch.loops &&
            (*(volatile int *)&launch.host->stop ||
             ns - launched_ns > LAUNCH_LIMIT_MS * 1000000ull)) {
            shared().host_wants_stop = 1;
        }
    }
}
