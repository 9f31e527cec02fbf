/* The instructions of four warps together: wgmma and setmaxnreg.
 *
 * A wgmma is computed at its issue, since its accumulators are the kernel's variables. A card may
 * read the shared operands at any time up to the wait, so it is a fault if they differ by then. */
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/util.h"
#include "gpu.h"

enum {
    WARPS = 4,
    THREADS = WARPS * EMU_LANES,
    M = 64,
    K = 16,
    MAX_N = 256,
    CHUNK_ELEMENTS = CHUNK_BYTES / 2,
    SM_REGISTERS = 65536,
    MAX_REGISTERS = 256,
};

typedef struct {
    uint64_t descriptor;
    unsigned extent; /* Along M or N. 0 if the operand is in registers. */
    bool mn_major;
} operand;

typedef struct {
    operand a, b;
    uint64_t checksum;
    unsigned group;
} product;

typedef struct warpgroup {
    barrier meeting;
    const char *instruction;
    const void *offers[THREADS];
    /* Of the wgmma that is being issued: [k][mn] if MN-major, and otherwise [mn][k]. */
    uint16_t a[M * K], b[MAX_N * K];
    arena arena;
    LIST(product) pending; /* Oldest first. */
    int extra_registers;   /* Of each thread, since the launch. */
} warpgroup;

static warpgroup *own_warpgroup(void) {
    warpgroup **own = &running()->warp->block->warpgroups[emu_self->warp / WARPS];
    return *own = *own ? *own : xcalloc(1, sizeof **own);
}

/* The last thread to come gets true, and must call dismiss. The others get false after that. */
static bool gather(warpgroup *g, const char *instruction, const void *offer) {
    if (g->meeting.arrived && g->instruction != instruction) {
        emu_fault("a warpgroup is at both %s and %s", g->instruction, instruction);
    }
    g->instruction = instruction;
    g->offers[emu_self->warp % WARPS * EMU_LANES + emu_self->lane] = offer;
    if (++g->meeting.arrived == THREADS) {
        return true;
    }
    barrier_wait(&g->meeting, g->meeting.generation, "the rest of the warpgroup");
    return false;
}

static void dismiss(warpgroup *g) {
    barrier_open(&g->meeting, running()->warp - emu_self->warp % WARPS, WARPS);
}

/* ---- Operands in shared memory
 *
 * A descriptor holds a start, a leading offset (LBO) and a stride offset (SBO), in units of 16
 * bytes. An atom is 8 rows of one swizzle span each, or of 16 bytes with no swizzle. The steps from
 * one atom to the next are:
 *
 *                              a row runs along    next in M or N    next in K
 *     K-major, no swizzle      K                   SBO               LBO
 *     K-major, swizzled        K                   SBO               none: 16 fit in a row
 *     MN-major, no swizzle     M or N              SBO               LBO
 *     MN-major, swizzled       M or N              LBO               SBO
 *
 * The swizzle then applies to the whole address. */

static unsigned field(uint64_t descriptor, int shift) {
    return (unsigned)(descriptor >> shift & 0x3fff) * CHUNK_BYTES;
}

/* Copies the operand, and returns a checksum that goes on from `sum`. */
static uint64_t read_operand(operand o, uint16_t *to, uint64_t sum) {
    static const unsigned spans[] = {CHUNK_BYTES, 128, 64, 32};
    const block *own = running()->warp->block;
    unsigned span = spans[o.descriptor >> 62];
    unsigned start = shared_offset(field(o.descriptor, 0));
    bool swapped = o.mn_major && span > CHUNK_BYTES;
    unsigned mn_step = field(o.descriptor, swapped ? 16 : 32);
    unsigned k_step = field(o.descriptor, swapped ? 32 : 16);
    unsigned rows = o.mn_major ? K : o.extent;
    unsigned row_bytes = 2 * (o.mn_major ? o.extent : K);
    unsigned atom_down = o.mn_major ? k_step : mn_step;
    unsigned atom_across = o.mn_major ? mn_step : k_step;
    int span_bits = __builtin_ctz(span);
    if (o.descriptor >> 49 & 7) {
        emu_fault("the emulator has no base offset in a wgmma descriptor");
    }
    for (unsigned row = 0; row < rows; row++) {
        unsigned first = start + row / 8 * atom_down + row % 8 * span;
        for (unsigned at = 0; at < row_bytes; at += CHUNK_BYTES, to += CHUNK_ELEMENTS) {
            unsigned offset =
                swizzled(first + (at >> span_bits) * atom_across + (at & (span - 1)), span);
            if ((uint64_t)offset + CHUNK_BYTES > gpu.launch->shared_bytes) {
                emu_fault("a wgmma operand is out of bounds, at offset %d of %u in shared memory",
                          (int)offset, gpu.launch->shared_bytes);
            }
            if (own->awaited[offset / CHUNK_BYTES]) {
                emu_fault(
                    "a wgmma reads shared memory at offset %u while a copy to it is in flight",
                    offset);
            }
            uint64_t words[2];
            memcpy(words, own->shared + offset, CHUNK_BYTES);
            memcpy(to, words, CHUNK_BYTES);
            sum = ((sum ^ sum >> 29) + words[0]) * 0x9e3779b97f4a7c15;
            sum = (sum ^ sum >> 29) + words[1];
        }
    }
    return sum;
}

static uint64_t read_operands(warpgroup *g, const product *p) {
    return read_operand(p->b, g->b, read_operand(p->a, g->a, 0));
}

/* ---- Products */

/* to[k][mn] */
static inline void decode(float (*restrict to)[MAX_N], const uint16_t *restrict from,
                          unsigned extent, bool mn_major, bool is_f16) {
    for (size_t k = 0; k < K; k++) {
        for (size_t i = 0; i < extent; i++) {
            to[k][i] = from_16_bits(from[mn_major ? k * extent + i : i * K + k], is_f16);
        }
    }
}

/* Thread 32w + 4g + t holds the rows 16w + g and 16w + g + 8, and of each 8 columns 2t and 2t + 1.
 * The sums have the order of mma's. */
__attribute__((target_clones("avx512f", "avx2", "default"))) static void
multiply(warpgroup *g, const emu_wgmma *form) {
    static _Alignas(64) float a[K][MAX_N];
    static _Alignas(64) float b[K][MAX_N];
    const emu_wgmma *const *threads = (const emu_wgmma *const *)g->offers;
    size_t n = form->n;
    for (int thread = 0; thread < THREADS && form->a_registers; thread++) {
        for (int i = 0; i < 4; i++) {
            int row = thread / EMU_LANES * 16 + thread % EMU_LANES / 4 + i % 2 * 8;
            memcpy(&g->a[row * K + i / 2 * 8 + thread % 4 * 2], &threads[thread]->a_registers[i],
                   4);
        }
    }
    decode(a, g->a, M, form->a_mn_major, form->is_f16);
    decode(b, g->b, form->n, form->b_mn_major, form->is_f16);
    for (int quad = 0; quad < THREADS / 4; quad++) {
        int row = quad / 8 * 16 + quad % 8;
        float sums[2][MAX_N];
        for (size_t column = 0; column < n; column++) {
            float upper = 0;
            float lower = 0;
#pragma GCC unroll 16
            for (int k = 0; k < K; k++) {
                upper += a[k][row] * b[k][column];
                lower += a[k][row + 8] * b[k][column];
            }
            sums[0][column] = upper * form->sign;
            sums[1][column] = lower * form->sign;
        }
        for (size_t t = 0; t < 4; t++) {
            float *restrict d = threads[4 * quad + (int)t]->d;
            if (!form->accumulates) {
                memset(d, 0, n / 2 * sizeof *d);
            }
            for (size_t column = 2 * t; column < n; column += 8, d += 4) {
                d[0] += sums[0][column];
                d[1] += sums[0][column + 1];
                d[2] += sums[1][column];
                d[3] += sums[1][column + 1];
            }
        }
    }
}

static bool same_form(const emu_wgmma *x, const emu_wgmma *y) {
    return x->a == y->a && x->b == y->b && x->n == y->n && x->accumulates == y->accumulates &&
           !x->a_registers == !y->a_registers;
}

void emu_wgmma_fence(void) {
    running()->has_fenced = true;
}

void emu_wgmma_issue(const emu_wgmma *own) {
    warpgroup *g = own_warpgroup();
    if (!running()->has_fenced) {
        emu_fault("a thread's first wgmma has no wgmma.fence before it");
    }
    /* The first thread reads, so that a missing barrier after the others' writes shows. */
    if (!g->meeting.arrived) {
        product p = {.a = {own->a, own->a_registers ? 0 : M, own->a_mn_major},
                     .b = {own->b, own->n, own->b_mn_major},
                     .group = running()->products_committed};
        p.checksum = read_operands(g, &p);
        LIST_PUSH(&g->arena, g->pending, p);
    }
    if (gather(g, "wgmma.mma_async", own)) {
        for (int i = 0; i < THREADS; i++) {
            if (!same_form(own, g->offers[i])) {
                emu_fault("thread %d of the warpgroup gives a wgmma other operands", i);
            }
        }
        multiply(g, own);
        dismiss(g);
    }
}

void emu_wgmma_commit(void) {
    running()->products_committed++;
}

void emu_wgmma_wait(unsigned groups_left) {
    warpgroup *g = own_warpgroup();
    if (!gather(g, "wgmma.wait_group", NULL)) {
        return;
    }
    scheduler_linger("a group of wgmma");
    int kept = 0;
    for (int i = 0; i < g->pending.count; i++) {
        const product *p = &g->pending.at[i];
        if (running()->products_committed - p->group <= groups_left) {
            g->pending.at[kept++] = *p;
        } else if (read_operands(g, p) != p->checksum) {
            emu_fault("shared memory changed while a wgmma was reading it, with B at offset %u",
                      shared_offset(field(p->b.descriptor, 0)));
        }
    }
    g->pending.count = kept;
    dismiss(g);
}

/* ---- Registers */

/* A block starts with all that its __launch_bounds__ allow, and gets no more. */
void emu_set_registers(int count) {
    const emu_kernel *kernel = gpu.launch->kernel;
    int threads = (int)round_up(kernel->most_threads, THREADS) * kernel->least_blocks;
    int at_launch = MIN(SM_REGISTERS / threads / 8 * 8, MAX_REGISTERS);
    block *own = running()->warp->block;
    warpgroup *g = own_warpgroup();
    if (count < 24 || count > MAX_REGISTERS || count % 8) {
        emu_fault("setmaxnreg to %d; expected a multiple of 8 from 24 to 256", count);
    }
    if (!gather(g, "setmaxnreg", NULL)) {
        return;
    }
    int more = count - at_launch - g->extra_registers;
    running()->waits_for = "registers that no warpgroup has given up";
    while (more > own->spare_registers) {
        emu_yield();
    }
    running()->waits_for = NULL;
    own->spare_registers -= more;
    g->extra_registers += more;
    dismiss(g);
}

void warpgroups_finish(block *b) {
    for (int i = 0; i < COUNT_OF(b->warpgroups); i++) {
        if (b->warpgroups[i] && b->warpgroups[i]->pending.count) {
            emu_fault("the block exits while a wgmma of warpgroup %d is pending", i);
        }
    }
    warpgroups_drop(b);
}

void warpgroups_drop(block *b) {
    for (int i = 0; i < COUNT_OF(b->warpgroups); i++) {
        if (b->warpgroups[i]) {
            arena_free(&b->warpgroups[i]->arena);
            free(b->warpgroups[i]);
            b->warpgroups[i] = NULL;
        }
    }
}
