// The barriers that tell when the copies into a slot have landed, and when it is free again.

// On sm_120 a copy to shared::cluster becomes a call into the driver. Elsewhere that form
// stays, since older compilers know no other.
#if __CUDA_ARCH__ >= 1200
#define COPY_TARGET "shared::cta"
#else
#define COPY_TARGET "shared::cluster"
#endif

FN bool phase_ended(u64 *barrier, u32 phase) {
    u32 ended;
    asm volatile("{.reg .pred p;"
#if BULK_COPY
                 "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
#else
                 "mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
#endif
                 "selp.u32 %0, 1, 0, p;}"
                 : "=r"(ended)
                 : "r"(shared_address(barrier)), "r"(phase)
                 : "memory");
    return ended;
}

template <int COUNT> FN void barrier_init(u64 *barrier) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "n"(COUNT));
}
