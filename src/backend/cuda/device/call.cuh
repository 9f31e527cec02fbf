// The kernel of a program that is called on the caller's tensors. It follows the generated run_task
// and load_task. Launch it with THREADS threads in each of BLOCKS blocks.
//
// A launch may begin while the one before it runs, and touches no memory until that has ended.

// Blocks are dealt to the workers in turn, from the kernel's first worker on.
template <class Worker, class Task> FN void for_each_task(Worker &w, Task task) {
    const kernel_row &row = kernel_rows[w.kernel];
#pragma unroll 1
    for (int block = (blockIdx.x + BLOCKS - row.first_worker) % BLOCKS; block < row.blocks;
         block += BLOCKS) {
        task(row.code, block);
        if (row.blocks <= BLOCKS) {
            break;
        }
    }
}

FN void renew_deadline(const call_args &call) {
    if (threadIdx.x == 0) {
        shared().deadline = clock64() + call.head.patience_cycles;
    }
}

// Scratch is free again, and the plan's clocks count on every thread having ended the task.
FN void end_task(const call_args &call) {
    consumers_barrier();
    renew_deadline(call);
}

FN void pass_fence(const call_args &call, u32 passed) {
    if (threadIdx.x == 0) {
        arrive(&call.head.control->arrivals);
        wait_for_count(&call.head.control->arrivals, (passed + 1) * BLOCKS);
    }
    consumers_barrier();
}

FN void consume(const call_args &call) {
    __builtin_assume(threadIdx.x < CONSUMERS);
    Consumer w;
    w.call = &call;
    w.workspace = call.head.workspace;
    wait_for_last_launch();
    renew_deadline(call);
    // Each worker counts the calls itself, so no call waits for all workers to end.
    volatile u32 *calls = &call.head.control->calls[blockIdx.x];
    const u32 epoch = POLLS ? *calls : 0;
    u32 fences = epoch * FENCES;
    int stuck = 0;
    w.tag_base = epoch % 2 * TAGS_A_STEP;
#pragma unroll UNROLLED_KERNELS
    for (int kernel = 0; kernel < KERNELS; kernel++) {
        w.kernel = kernel;
        if (kernel_rows[kernel].fenced) {
            pass_fence(call, fences++);
        }
        // Nothing follows a thread's last task, so that the launch ends as soon as its stores do.
        for_each_task(w, [&](int code, int block) {
            run_task(w, code, block);
            if (kernel_rows[kernel].blocks > BLOCKS) {
                end_task(call);
            }
        });
        if (kernel + 1 < KERNELS) {
            end_task(call);
        }
        if (POLLS && kernel == 0 && threadIdx.x == 0) {
            *calls = epoch + 1;
        }
        stuck = !stuck && shared().aborted ? kernel + 1 : stuck;
#if CLUSTER
        cluster_barrier(kernel + 1 < KERNELS);
#endif
    }
    shared().finished = 1;
    if (stuck) {
        *(volatile int *)call.head.fault = stuck;
    }
}

FN void stream(const call_args &call) {
    Loader l;
    l.call = &call;
    wait_for_last_launch();
#pragma unroll UNROLLED_KERNELS
    for (int kernel = 0; kernel < KERNELS; kernel++) {
        l.kernel = kernel;
        for_each_task(l, [&](int code, int block) { load_task(l, code, block); });
#if CLUSTER
        cluster_barrier(kernel + 1 < KERNELS);
#endif
    }
    l.drain(call.head.timeout_ms);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fata_kernel(const __grid_constant__ call_args call) {
    let_next_launch_begin();
    ring_init();
    if (threadIdx.x == 0) {
        shared().aborted = 0;
        shared().finished = 0;
        shared().deadline = 0x7fffffffffffffff;
    }
    __syncthreads();
    if (warp_id() < WARPS) {
        consume(call);
    } else {
        stream(call);
    }
}
