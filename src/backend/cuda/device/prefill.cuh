// What the kernels of a prefill chunk share. Each is a launch of its own, over plain memory.
extern __shared__ __align__(128) char shared_memory[];

struct Shared {
    char scratch[SCRATCH_BYTES];
};

FN Shared &shared() {
    return *(Shared *)shared_memory;
}

FN void consumers_barrier() {
    __syncthreads();
}

struct Consumer {
    const prefill_args &chunk;

    FN explicit Consumer(const prefill_args &args) : chunk(args) {
        let_next_launch_begin();
        wait_for_last_launch();
    }

    template <class T> FN T *address(int word) const {
        return (T *)chunk.tensors[(word - RECORD_PARAMS) / 2];
    }
};

// N neighbours, from a multiple of N on, in one store.
template <class T, int N> FN void put_run(T *to, i64 offset, const float (&values)[N]) {
    struct __align__(N * sizeof(T)) Run {
        T at[N];
    }
    run;
#pragma unroll
    for (int i = 0; i < N; i++) {
        put(run.at, i, values[i]);
    }
    *(Run *)(to + offset) = run;
}
