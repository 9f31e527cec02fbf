/* Runs seeded samples on a back end and compares them with the reference, or only compiles them for
 * an H100. Seeds below 99 give decoders (97 and 98 with no pages), 99 every elementwise operator,
 * and the rest random graphs. The search modes run the search's candidates in place of the default
 * fuser's kernels. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/cuda.h"
#include "base/util.h"
#include "compile/compile.h"
#include "gpu.h"
#include "sample_decoder.h"
#include "sample_operators.h"
#include "sample_random.h"
#include "searched.h"
#include "trial.h"

enum { UNPAGED_SEED = 97, OPERATORS_SEED = 99, EXIT_USAGE = 2 };

/* Its rows lie apart. In the short one, a block of attention has one round. */
static decoder_sizes unpaged_sizes(bool is_short) {
    decoder_sizes sizes = small_decoder;
    sizes.rows = sizes.layers = 1;
    sizes.kv_heads = 2;
    sizes.head_size = 128;
    sizes.positions = is_short ? 100 : 5000;
    sizes.page_length = 0;
    return sizes;
}

static sample *sample_of(uint64_t seed) {
    if (seed >= OPERATORS_SEED) {
        return seed == OPERATORS_SEED ? sample_operators(seed) : sample_random(seed);
    }
    decoder_sizes sizes =
        seed < UNPAGED_SEED ? decoder_sizes_of(seed) : unpaged_sizes(seed == UNPAGED_SEED);
    return sample_decoder(&sizes, seed);
}

static fata_status run_cpu(sample *s, uint64_t seed, backend *gpu, fata_error *err) {
    (void)gpu;
    for (int setup = 0; setup < CPU_SETUPS; setup++) {
        TRY(trial_run_cpu(s, setup, seed, err));
    }
    return s->decodes ? FATA_OK : trial_call_cpu(s, seed, err);
}

static fata_status run_cuda(sample *s, uint64_t seed, backend *gpu, fata_error *err) {
    trial_options options = {
        .backend = gpu, .precision = PRECISION_TENSOR_CORE, .cut = trial_cuts(seed)};
    return trial_run(s, &options, err);
}

static fata_status run_compile(sample *s, uint64_t seed, backend *gpu, fata_error *err) {
    (void)seed, (void)gpu;
    cuda_device device;
    plan p;
    TRY(cuda_describe("sm_90", &device, err));
    compile_target target = cuda_target(&device);
    TRY(compile_graph(s->graph, &target, COMPILE_UNVERIFIED, &s->arena, &p, err));
    fata_status status;
    strbuf source = {0};
    strbuf cubin = {0};
    TRY_OR_DONE(cuda_emit(&device, &p, false, &source, err));
    status = cuda_compile(&device, source.text, &cubin, NULL, err);
done:
    strbuf_free(&source);
    strbuf_free(&cubin);
    return status;
}

/* Shows a failing seed's graph, and its µGraph with a GPU's cuts. */
static fata_status run_print(sample *s, uint64_t seed, backend *gpu, fata_error *err) {
    (void)seed, (void)gpu;
    TRY(graph_check(s->graph, err));
    strbuf text = {0};
    mugraph m;
    fuse_graph(s->graph, &gpu_like_target.fuse, &s->arena, &m);
    graph_print(s->graph, &text);
    mugraph_print(&m, &text);
    fputs(text.text, stdout);
    strbuf_free(&text);
    return FATA_OK;
}

static fata_status run_search_cpu(sample *s, uint64_t seed, backend *gpu, fata_error *err) {
    (void)gpu;
    return searched_run_cpu(s, seed, err);
}

static const struct {
    const char *name;
    fata_status (*run)(sample *s, uint64_t seed, backend *gpu, fata_error *err);
} modes[] = {{"cpu", run_cpu},
             {"cuda", run_cuda},
             {"compile", run_compile},
             {"print", run_print},
             {"search-cpu", run_search_cpu},
             {"search-cuda", searched_run_cuda}};

static bool parse_count(const char *text, uint64_t *out) {
    char *end;
    *out = strtoull(text, &end, 10);
    return *text >= '0' && *text <= '9' && !*end;
}

int main(int argc, char **argv) {
    int mode = 0;
    uint64_t first;
    uint64_t count;
    while (argc == 4 && mode < COUNT_OF(modes) && strcmp(argv[1], modes[mode].name) != 0) {
        mode++;
    }
    if (argc != 4 || mode == COUNT_OF(modes) || !parse_count(argv[2], &first) ||
        !parse_count(argv[3], &count)) {
        fputs(
            "usage: differential cpu|cuda|compile|print|search-cpu|search-cuda FIRST_SEED COUNT\n",
            stderr);
        return EXIT_USAGE;
    }
    fata_error err;
    backend *gpu = NULL;
    if (strstr(modes[mode].name, "cuda") && cuda_open(0, &gpu, &err) != FATA_OK) {
        fprintf(stderr, "%s\n", err.message);
        return gpu_failure_status();
    }
    uint64_t failures = 0;
    for (uint64_t seed = first; seed - first < count; seed++) {
        sample *s = sample_of(seed);
        if (modes[mode].run(s, seed, gpu, &err) != FATA_OK) {
            for (char *at = strchr(err.message, '\n'); at; at = strchr(at, '\n')) {
                *at = ' ';
            }
            printf("seed %" PRIu64 ": %s\n", seed, err.message);
            fflush(stdout);
            failures++;
        }
        sample_free(s);
    }
    if (gpu) {
        gpu->calls->close(gpu);
    }
    printf("%" PRIu64 " of %" PRIu64 " seeds failed\n", failures, count);
    return failures != 0;
}
