/* Says what went wrong and where. Source lines come from addr2line, if it is installed. */
#include <dlfcn.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "base/arena.h"
#include "base/strbuf.h"
#include "base/util.h"
#include "gpu.h"

enum { MAX_FRAMES = 16, MAX_PLACES = 24, MAX_RANGES = 8 };

/* Offsets into the kernel's module, innermost first. */
typedef struct {
    uintptr_t offsets[MAX_FRAMES];
    int count;
} backtrace;

static void add_frame(backtrace *trace, const char *code) {
    Dl_info info;
    if (trace->count < MAX_FRAMES && dladdr(code, &info) &&
        info.dli_fbase == gpu.launch->module_base) {
        trace->offsets[trace->count++] = (uintptr_t)(code - gpu.launch->module_base);
    }
}

static void add_callers(backtrace *trace, const fiber *f, void *const *record) {
    while (record && fiber_owns(f, record) && record[1]) {
        add_frame(trace, (const char *)record[1] - 1);
        record = (uintptr_t)record[0] > (uintptr_t)record ? record[0] : NULL;
    }
}

static void print_backtrace(const backtrace *trace) {
    strbuf command = {0};
    strbuf_printf(&command, "addr2line -Cfips -e %s", gpu.launch->module_path);
    for (int i = 0; i < trace->count; i++) {
        strbuf_printf(&command, " %zx", trace->offsets[i]);
    }
    // NOLINTNEXTLINE(cert-env33-c): the command has no text from outside.
    FILE *lines = trace->count ? popen(command.text, "r") : NULL;
    char line[2048];
    while (lines && fgets(line, sizeof line, lines)) {
        const char *function = line + (line[0] == ' ' ? strlen(" (inlined by) ") : 0);
        const char *place = strstr(line, " at ");
        /* The emulator's own headers end in .hpp. */
        if (place && !strstr(place, ".hpp:") && !strstr(place, "??")) {
            place += strlen(" at ");
            fprintf(stderr, "    %.*s in %.*s\n", (int)strcspn(place, " \n"), place,
                    (int)MIN(strcspn(function, "("), (size_t)(place - 4 - function)), function);
        }
    }
    if (lines) {
        pclose(lines);
    }
    strbuf_free(&command);
}

static unsigned thread_number(const fiber *f) {
    return f->identity.warp * EMU_LANES + f->identity.lane;
}

static unsigned block_number(const fiber *f) {
    return f->identity.cluster * f->identity.cluster_size + f->identity.cluster_rank;
}

__attribute__((noreturn)) static void fail(const char *code, void *const *record) {
    backtrace trace = {0};
    add_frame(&trace, code);
    add_callers(&trace, running(), record);
    fprintf(stderr, "emulator: %s\n  in %s, block %u, thread %u\n", gpu.failure, gpu.launch->name,
            block_number(running()), thread_number(running()));
    print_backtrace(&trace);
    scheduler_abandon();
}

void report_failure(void) {
    fail(NULL, __builtin_frame_address(0));
}

void emu_fault(const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(gpu.failure, sizeof gpu.failure, format, args);
    va_end(args);
    fail(NULL, __builtin_frame_address(0));
}

/* The threads that are at one place. */
typedef struct {
    backtrace trace;
    const char *waits_for;
    const fiber *first, *last; /* Of the range that is still growing. */
    int threads, ranges;
    strbuf who;
} place;

static void end_range(place *p) {
    if (p->first && p->ranges++ < MAX_RANGES) {
        strbuf_printf(&p->who, " %u:%u-%u", block_number(p->first), thread_number(p->first),
                      thread_number(p->last));
    }
}

static void note_thread(place *places, int *count, const fiber *f) {
    backtrace trace = {0};
    add_callers(&trace, f, f->stack_pointer);
    place *p = places;
    while (p < places + *count &&
           (p->waits_for != f->waits_for ||
            memcmp(p->trace.offsets, trace.offsets, sizeof trace.offsets) != 0)) {
        p++;
    }
    if (p == places + MAX_PLACES) {
        return;
    }
    if (p == places + *count) {
        places[(*count)++] = (place){.trace = trace, .waits_for = f->waits_for};
    }
    if (!p->last || block_number(p->last) != block_number(f) ||
        thread_number(p->last) + 1 != thread_number(f)) {
        end_range(p);
        p->first = f;
    }
    p->last = f;
    p->threads++;
}

void report_waits(const char *heading) {
    place places[MAX_PLACES];
    int count = 0;
    for (unsigned i = 0; i < gpu.block_count * gpu.warps_a_block; i++) {
        const warp *w = &gpu.blocks->warps[i];
        for (int lane = 0; lane < EMU_LANES; lane++) {
            if (w->alive >> lane & 1) {
                note_thread(places, &count, &w->lanes[lane]);
            }
        }
    }
    fprintf(stderr, "emulator: %s\n", heading);
    for (place *p = places; p < places + count; p++) {
        end_range(p);
        fprintf(stderr, "  %d threads %s%s (block:threads%s%s)\n", p->threads,
                p->waits_for ? "wait for " : "poll", p->waits_for ? p->waits_for : "", p->who.text,
                p->ranges > MAX_RANGES ? " ..." : "");
        print_backtrace(&p->trace);
        strbuf_free(&p->who);
    }
}

static void on_signal(int number, siginfo_t *info, void *machine) {
    const greg_t *registers = ((ucontext_t *)machine)->uc_mcontext.gregs;
    if (!emu_self || !fiber_owns(running(), (void *)registers[REG_RSP])) {
        /* Not the kernel's. It comes again, for the handler that was there before. */
        report_catch_signals(false);
        return;
    }
    if (number != SIGSEGV) {
        snprintf(gpu.failure, sizeof gpu.failure, "%s",
                 number == SIGFPE ? "an integer division by zero" : "a misaligned access");
    } else if (!memory_refuses(info->si_addr)) {
        snprintf(gpu.failure, sizeof gpu.failure, "an access out of bounds, at %p", info->si_addr);
    }
    fail((const char *)registers[REG_RIP], (void *const *)registers[REG_RBP]);
}

void report_catch_signals(bool on) {
    /* The compiler's alignment checks trap with SIGILL. */
    static const int numbers[] = {SIGSEGV, SIGFPE, SIGILL};
    static struct sigaction before[COUNT_OF(numbers)];
    struct sigaction own = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_NODEFER};
    for (int i = 0; i < COUNT_OF(numbers); i++) {
        sigaction(numbers[i], on ? &own : &before[i], on ? &before[i] : NULL);
    }
}
