/* The CPU back end: each worker of a plan is a thread. */
#ifndef FATA_CPU_CPU_H
#define FATA_CPU_CPU_H

#include "backend/backend.h"

enum { MAX_THREADS = 256 };

typedef struct {
    int threads;          /* 0 means one a core, up to a limit. */
    const char *routines; /* As for simd_find. */
    /* For tests. Unless 0, one thread runs all workers' tasks, in a random legal order. */
    uint64_t shuffle_seed;
    int ranks;       /* Each is an equal group of the threads, and has at least one. 0 means 1. */
    peers processes; /* In place of `ranks`. Each takes the fewest threads that any has. */
} cpu_options;

compile_target cpu_target(int threads);
fata_status cpu_open(const cpu_options *options, backend **out, fata_error *err);
/* The tile programs of a µGraph that was compiled for the target. */
void cpu_print_tiles(const compile_target *target, const mugraph *m, strbuf *out);

#endif
