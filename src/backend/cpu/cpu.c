#include "backend/cpu/cpu.h"

#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "backend/cpu/code.h"
#include "backend/cpu/program.h"
#include "base/host.h"
#include "base/random.h"
#include "base/util.h"
#include "tile/text/text.h"

enum {
    /* Memory is the limit well before this many. */
    MOST_DEFAULT_THREADS = 32,
    /* A mapping's size is kept in front of the memory that is handed out. */
    HEADER_BYTES = 64,
    BANDWIDTH_BYTES = 1 << 30,
    BANDWIDTH_COLUMNS = 1024,
    BANDWIDTH_ROWS = 256,
    BANDWIDTH_RUNS = 3,
};

static int default_threads(int cores) {
    return MIN(MAX(cores, 1), MOST_DEFAULT_THREADS);
}

/* The device is its number of threads, up to a power of two. A µGraph does not depend on the
 * processor's instructions. */
static double estimate_ns(const void *device, const block_graph *b, const launch_shape *launch) {
    arena scratch = {0};
    const cpu_traits cpu = {.threads = *(const int *)device};
    double ns = code_compile(b, launch, cpu, &scratch).estimate_ns;
    arena_free(&scratch);
    return ns;
}

/* A wide step computes only its rows in use, so one bucket serves. A prefill step holds one
 * request, so that its attention is a product of matrices. */
static const step_shape buckets[] = {
    {1, 1, false},   {2, 2, false},     {4, 4, false},  {8, 8, false},
    {16, 16, false}, {256, 256, false}, {512, 1, true}, {0}};

compile_target cpu_target(int threads) {
    int workers = threads ? threads : default_threads(pool_core_count());
    static const int powers[] = {1, 2, 4, 8, 16, 32, 64, 128, MAX_THREADS};
    const int *power = powers;
    while (*power < MIN(workers, MAX_THREADS)) {
        power++;
    }
    compile_target target = {
        .fuse = {.workers = workers,
                 .output_tile = 16,
                 .position_tile = 64,
                 .position_bytes = 1 << 20},
        .estimate_ns = estimate_ns,
        .device = power,
        .buckets = buckets,
        .short_prompt = 32,
        .calls = CALLS_SEPARATE,
    };
    snprintf(target.name, sizeof target.name, "cpu, %d workers", workers);
    return target;
}

void cpu_print_tiles(const compile_target *target, const mugraph *m, strbuf *out) {
    arena scratch = {0};
    tile_listing all = {0};
    const cpu_traits cpu = {.threads = *(const int *)target->device};
    const cpu_code *codes = code_compile_all(m, cpu, &scratch);
    for (int i = 0; i < m->codes.count; i++) {
        cpu_code code = codes[i];
        for (int pass = 0; pass < code.passes.count; pass++) {
            LIST_PUSH(&scratch, all,
                      (tile_entry){i, mugraph_first_user(m, i)->name,
                                   code.passes.at[pass].kernel->program});
        }
    }
    tile_print(&all, out);
    arena_free(&scratch);
}

static void close_backend(backend *b) {
    pool_free(((cpu_backend *)b)->pool);
    free(b);
}

/* All memory that the process may use, since the system frees its caches on demand. */
static int64_t free_bytes(backend *b) {
    (void)b;
    return host_memory_bytes();
}

static fata_status allocate(backend *b, int64_t bytes, void **out, fata_error *err) {
    (void)b;
    size_t size = (size_t)bytes + HEADER_BYTES;
    size_t *header = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (header == MAP_FAILED) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %" PRId64 " bytes", bytes);
    }
    madvise(header, size, MADV_HUGEPAGE);
    *header = size;
    *out = (char *)header + HEADER_BYTES;
    return FATA_OK;
}

static void release(backend *b, void *memory) {
    (void)b;
    if (memory) {
        size_t *header = (size_t *)((char *)memory - HEADER_BYTES);
        munmap(header, *header);
    }
}

static fata_status copy(backend *b, void *to, const void *from, int64_t bytes, fata_error *err) {
    (void)b, (void)err;
    memcpy(to, from, (size_t)bytes);
    return FATA_OK;
}

static fata_status apply_patches(backend *b, const patch_list *list, fata_error *err) {
    (void)b, (void)err;
    for (const patch *own = list->at; own < list->at + list->count; own++) {
        for (int i = 0; i < own->count; i++) {
            memcpy(&own->to[i], &own->values[i % 2], sizeof *own->to);
        }
    }
    return FATA_OK;
}

typedef struct {
    const random_fill *fill;
    void *memory;
    int workers;
} fill_job;

static void fill_share(void *user, int worker) {
    const fill_job *job = user;
    const random_fill *f = job->fill;
    for (int64_t row = f->rows * worker / job->workers; row < f->rows * (worker + 1) / job->workers;
         row++) {
        for (int64_t column = 0; column < f->columns; column++) {
            dtype_store((dtype)f->type, job->memory,
                        row * f->row_stride + column * f->column_stride,
                        random_fill_value(f, row, column));
        }
    }
}

static fata_status randomize(backend *b, void *to, const random_fill *fill, fata_error *err) {
    (void)err;
    cpu_backend *cpu = (cpu_backend *)b;
    pool_run(cpu->pool, fill_share, &(fill_job){fill, to, cpu->shuffle_seed ? 1 : cpu->threads});
    return FATA_OK;
}

static void encode_tile(void *user, int tile) {
    const matrix_slice *slice = user;
    for (int64_t qblock = 0; qblock < slice_qblocks_a_tile(slice); qblock++) {
        qblock_encode(slice, tile * slice_qblocks_a_tile(slice) + qblock);
    }
}

static fata_status encode(backend *b, const matrix_slice *slice, fata_error *err) {
    (void)err;
    pool_each(((cpu_backend *)b)->pool, (int)ceil_div(slice->rows, QBLOCK_ROWS), encode_tile,
              (void *)slice);
    return FATA_OK;
}

typedef struct {
    const simd_routines *simd;
    const matrix_slice *slice;
} expand_job;

static void expand_row(void *user, int row) {
    const expand_job *job = user;
    const matrix_slice *slice = job->slice;
    coded_matrix w = {slice->format, slice->qblocks, slice->pitch};
    for (int64_t at = row * slice->pitch; at < (row + 1) * slice->pitch; at += QBLOCK_COLUMNS) {
        float values[QBLOCK_COLUMNS];
        job->simd->decode(&w, at, QBLOCK_COLUMNS, values);
        for (int i = 0; i < QBLOCK_COLUMNS; i++) {
            /* Rounding would change a signalling NaN. */
            ((uint16_t *)slice->plain)[at + i] = slice->format.kind == FORMAT_PACKED
                                                     ? (uint16_t)(qblock_bits(values[i]) >> 16)
                                                     : bf16_from_float(values[i]);
        }
    }
}

static fata_status expand(backend *b, const matrix_slice *slice, fata_error *err) {
    (void)err;
    cpu_backend *cpu = (cpu_backend *)b;
    pool_each(cpu->pool, (int)slice->rows, expand_row, &(expand_job){cpu->simd, slice});
    return FATA_OK;
}

typedef struct {
    const cpu_backend *cpu;
    const char *memory;
} read_job;

/* A product with one row is the fastest read that there is here: it is bound by memory alone. */
static void read_share(void *user, int worker) {
    const read_job *job = user;
    float x[BANDWIDTH_COLUMNS] = {0};
    float out[BANDWIDTH_ROWS];
    int64_t tile_bytes = (int64_t)sizeof x * BANDWIDTH_ROWS;
    int64_t tiles = BANDWIDTH_BYTES / tile_bytes;
    int workers = job->cpu->threads;
    for (int64_t tile = tiles * worker / workers; tile < tiles * (worker + 1) / workers; tile++) {
        matrix w = {DTYPE_F32,         job->memory + tile * tile_bytes,
                    BANDWIDTH_COLUMNS, BANDWIDTH_ROWS,
                    BANDWIDTH_COLUMNS, STREAM_AHEAD_BYTES};
        job->cpu->simd->dot_rows(&(dot_job){w, &(product_row){x, out, 0}, .count = 1});
    }
}

static fata_status read_bandwidth(backend *b, double *bytes_per_second, fata_error *err) {
    cpu_backend *cpu = (cpu_backend *)b;
    void *memory;
    TRY(allocate(b, BANDWIDTH_BYTES, &memory, err));
    memset(memory, 0x3c, BANDWIDTH_BYTES);
    int64_t best_ns = INT64_MAX;
    for (int run = 0; run < BANDWIDTH_RUNS; run++) {
        int64_t begin_ns = clock_ns();
        pool_run(cpu->pool, read_share, &(read_job){cpu, memory});
        int64_t elapsed_ns = clock_ns() - begin_ns;
        best_ns = MIN(best_ns, elapsed_ns);
    }
    release(b, memory);
    *bytes_per_second = BANDWIDTH_BYTES * 1e9 / (double)best_ns;
    return FATA_OK;
}

static const backend_calls calls = {
    .close = close_backend,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .upload = copy,
    .download = copy,
    .patch = apply_patches,
    .allocate_mapped = allocate,
    .release_mapped = release,
    .randomize = randomize,
    .encode = encode,
    .expand = expand,
    .read_bandwidth = read_bandwidth,
    .load = cpu_program_load,
    .unload = cpu_program_unload,
    .run = cpu_program_run,
    .task_times = cpu_program_task_times,
    .call = cpu_program_call,
    .wait = cpu_program_wait,
    .time_calls = cpu_program_time_calls,
};

/* Ranks on one host share its CPU quota, and any cores that mpirun has not bound to one of them. */
static fata_status threads_of_process(const cpu_options *options, int *out, fata_error *err) {
    const peers *processes = &options->processes;
    cpu_set_t own = {0};
    cpu_set_t all[MAX_RANKS];
    sched_getaffinity(0, sizeof own, &own);
    TRY(peers_gather(processes, &own, sizeof own, all, err));
    int rivals = 1;
    for (int rank = 0; rank < processes->count; rank++) {
        CPU_AND(&all[rank], &all[rank], &own);
        rivals +=
            rank != processes->rank && processes->neighbours >> rank & 1 && CPU_COUNT(&all[rank]);
    }
    int cores = host_cores() / rivals;
    int quota = host_cpu_quota() / __builtin_popcount(processes->neighbours);
    int64_t threads = options->threads ? options->threads : default_threads(MIN(cores, quota));
    TRY(peers_least(processes, &threads, err));
    *out = (int)threads;
    return FATA_OK;
}

fata_status cpu_open(const cpu_options *options, backend **out, fata_error *err) {
    const simd_routines *simd = simd_find(options->routines);
    if (!simd) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "this CPU has no SIMD routines named %s; there are avx512, avx2 and portable",
                    options->routines);
    }
    if (options->threads < 0 || options->threads > MAX_THREADS) {
        return FAIL(err, FATA_INVALID, "%d threads; expected 1 to %d", options->threads,
                    MAX_THREADS);
    }
    int ranks = MAX(options->ranks, 1);
    const peers *processes = &options->processes;
    int workers = cpu_target(options->threads).fuse.workers / ranks;
    TRY(processes->count ? threads_of_process(options, &workers, err) : FATA_OK);
    compile_target target = cpu_target(MAX(workers, 1));
    int count = target.fuse.workers * ranks;
    pool *threads;
    TRY(pool_share(options->shuffle_seed ? 1 : count, &threads, err));
    cpu_backend *cpu = xcalloc(1, sizeof *cpu);
    *cpu = (cpu_backend){{.calls = &calls, .target = target, .rank_count = ranks, .sharers = ranks},
                         threads,
                         simd,
                         simd_find_rounded(simd),
                         options->shuffle_seed,
                         count};
    for (int rank = 0; rank < ranks; rank++) {
        cpu->base.ranks[rank] = &cpu->base;
    }
    snprintf(cpu->base.description, sizeof cpu->base.description, "CPU, %d thread%s, %s", count,
             count == 1 ? "" : "s", simd->name);
    int neighbours = __builtin_popcount(processes->neighbours);
    fata_status status =
        neighbours ? backend_join(&cpu->base, processes, neighbours, err) : FATA_OK;
    if (status != FATA_OK) {
        close_backend(&cpu->base);
        return status;
    }
    *out = &cpu->base;
    return FATA_OK;
}
