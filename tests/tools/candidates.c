/* Runs each of the search's candidates for a program on a GPU, against the reference. */
#include <stdio.h>

#include "backend/cuda/cuda.h"
#include "gpu.h"
#include "ir/text/parse.h"
#include "searched.h"

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: candidates PROGRAM\n", stderr);
        return 2;
    }
    fata_error err;
    backend *gpu;
    if (cuda_open(0, &gpu, &err) != FATA_OK) {
        fprintf(stderr, "%s\n", err.message);
        return gpu_failure_status();
    }
    arena a = {0};
    graph *g;
    bool passed =
        program_read(argv[1], &a, &g, &err) == FATA_OK && searched_run_all(g, gpu, &err) == FATA_OK;
    puts(passed ? "every candidate matches" : err.message);
    gpu->calls->close(gpu);
    arena_free(&a);
    return !passed;
}
