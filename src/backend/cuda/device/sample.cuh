// Runs the sampler after a step's last task. The workers divide into a group for each row that
// samples, and the workers of a group exchange their tallies as tagged words.
enum { TALLY_TAGS = (1 << (64 - SAMPLER_TALLY_BITS)) - 1 };

FN void join_warp(sampler_tally &tally) {
#pragma unroll 1
    for (int distance = 16; distance; distance /= 2) {
        tally.sum += from_partner(tally.sum, distance);
        tally.best = max(tally.best, from_partner(tally.best, distance));
    }
}

// Consecutive calls alternate between two places in scratch, so one barrier is enough.
FN void join_block(sampler_tally &tally, int turn) {
    sampler_tally *warps = (sampler_tally *)shared().scratch + turn * WARPS;
    join_warp(tally);
    if (lane_id() == 0) {
        warps[warp_id()] = tally;
    }
    consumers_barrier();
    tally = lane_id() < WARPS ? warps[lane_id()] : sampler_tally{0, 0};
    join_warp(tally);
}
static_assert(2 * WARPS * sizeof(sampler_tally) <= SCRATCH_BYTES, "too little scratch");
static_assert(MAX_WORKERS <= CONSUMERS, "a thread polls one worker");

STEP_FUNCTION sampler_tally sampler_join(sampler_group *group, sampler_tally tally) {
    volatile u64(*posts)[2] = ((control_block *)group->exchange)->tallies[group->passes % 2];
    const u64 tag = (u64)(group->passes++ % TALLY_TAGS + 1) << SAMPLER_TALLY_BITS;
    join_block(tally, 0);
    if (thread_id() == 0) {
        posts[blockIdx.x][0] = tally.sum | tag;
        posts[blockIdx.x][1] = tally.best | tag;
    }
    tally = {0, 0};
    if (thread_id() < group->workers) {
        volatile u64 *post = posts[group->leader + thread_id()];
        do {
            tally = {post[0] ^ tag, post[1] ^ tag};
        } while ((tally.sum | tally.best) >> SAMPLER_TALLY_BITS && !gives_up());
    }
    jitter();
    join_block(tally, 1);
    // After a time-out, any tally that all threads share and that names a token will do.
    return tally.best >> SAMPLER_TALLY_BITS || tally.sum >> SAMPLER_TALLY_BITS
               ? sampler_tally{0, SAMPLER_VOCABULARY - 1}
               : tally;
}

FN u32 sampled_rows(const launch_args &launch) {
    return __ballot_sync(ALL_LANES, launch.sampler.logits && lane_id() < STEP_ROWS &&
                                        shared().step.source[lane_id()] != STEP_ARGMAX);
}

FN void run_sampler(const launch_args &launch, u32 rows) {
    control_block *control = launch.control;
    if (thread_id() == 0) {
        for (int i = 0; i < 4; i++) {
            control->tallies[i / 2][blockIdx.x][i % 2] = 0;
        }
        arrive(&control->samplers);
        wait_for_count(&control->samplers, gridDim.x);
    }
    consumers_barrier();
    const int groups = min(__popc(rows), gridDim.x), workers = gridDim.x / groups;
    const int own = blockIdx.x / workers, worker = blockIdx.x % workers;
    sampler_group group = {worker * CONSUMERS + (int)thread_id(),
                           workers * CONSUMERS,
                           own * workers,
                           workers,
                           0,
                           control};
#pragma unroll 1
    for (int turn = 0; rows; turn++, rows &= rows - 1) {
        const int row = __ffs(rows) - 1;
        if (turn % groups == own) {
            const int token = sampler_run(&launch.sampler, &shared().step, row, &group,
                                          &launch.host->scores[shared().step.steps_left - 1][row]);
            if (group.first == 0) {
                control->drawn[row] = token;
                __threadfence_system();
            }
        }
    }
    consumers_barrier();
}
