// Runs the sampler after a step's last task. The workers divide into a group for each output that
// samples, or take the outputs in turn if those are more. The workers of a group exchange their
// tallies as tagged words.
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

// Every pass reads the mask, so the group first copies it from the host's memory.
STEP_FUNCTION const unsigned *sampler_mask(const sampler_memory *m, int request, int position,
                                           sampler_group *group) {
    const int words = m->mask_words - 1;
    const volatile u32 *posted = m->posted_masks + request * m->mask_words;
    u32 *copy = m->masks + request * m->mask_words;
    const bool missing = group->first < words && posted[words] != (u32)position;
    __threadfence_system();
#pragma unroll 4
    for (int word = group->first; word < words; word += group->stride) {
        copy[word] = posted[word];
    }
    __threadfence();
    const bool any_missing = sampler_join(group, {missing, 0}).sum != 0;
    __threadfence();
    return any_missing ? nullptr : copy;
}

// A bit for each of the 32 outputs from `first` on that goes through the sampler.
FN u32 sampled_among(const launch_args &launch, int first) {
    const int output = first + lane_id();
    return __ballot_sync(ALL_LANES, launch.sampler.logits && output < STEP_OUTPUTS &&
                                        current_step(launch)->source[output] != STEP_ARGMAX);
}

FN int sampled_outputs(const launch_args &launch) {
    int count = 0;
#pragma unroll
    for (int first = 0; first < STEP_OUTPUTS; first += 32) {
        count += __popc(sampled_among(launch, first));
    }
    return count;
}

FN void run_sampler(const launch_args &launch, int count) {
    control_block *control = launch.control;
    if (thread_id() == 0) {
        for (int i = 0; i < 4; i++) {
            control->tallies[i / 2][blockIdx.x][i % 2] = 0;
        }
        arrive(&control->samplers);
        wait_for_count(&control->samplers, gridDim.x);
    }
    consumers_barrier();
    const int groups = min(count, (int)gridDim.x), workers = gridDim.x / groups;
    const int own = blockIdx.x / workers, worker = blockIdx.x % workers;
    sampler_group group = {worker * CONSUMERS + (int)thread_id(),
                           workers * CONSUMERS,
                           own * workers,
                           workers,
                           0,
                           control};
    token_scores *scores = mailbox_scores(launch.host, STEP_OUTPUTS, shared().step.steps_left - 1);
#pragma unroll 1
    for (int first = 0, turn = 0; first < STEP_OUTPUTS; first += 32) {
#pragma unroll 1
        for (u32 left = sampled_among(launch, first); left; left &= left - 1) {
            const int output = first + __ffs(left) - 1;
            if (turn++ % groups != own) {
                continue;
            }
            const int token =
                sampler_run(&launch.sampler, current_step(launch), output, &group, scores + output);
            if (group.first == 0) {
                control->drawn[output] = token;
                __threadfence_system();
            }
        }
    }
    consumers_barrier();
}
