/* Counts and fails the calls of the driver and NVRTC, by standing in their tables. All
 * their arguments are integers or pointers, so on x86-64 one signature passes any of them on. */
#include <assert.h>
#include <string.h>

#include "backend/cuda/runtime/libraries/driver.h"
#include "backend/cuda/runtime/libraries/loader.h"
#include "base/util.h"
#include "sweep.h"

#define PARAMETERS                                                                          \
    long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, \
        long l, long m, long n, long o, long p
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p

enum { SLOTS = 80, UNKNOWN_ERROR = 999 };

typedef int (*any_call)(PARAMETERS);

static struct {
    const char *name;
    any_call real;
    int handles; /* That a success adds. */
    bool may_fail;
} slots[SLOTS];

static int pass_on(int slot, PARAMETERS) {
    const char *name = slots[slot].name;
    if (slots[slot].may_fail && fault_here(FAULT_GPU, name)) {
        return strstr(name, "Alloc") ? CU_OUT_OF_MEMORY : UNKNOWN_ERROR;
    }
    int result = slots[slot].real(ARGUMENTS);
    held.gpu_handles += result == 0 ? slots[slot].handles : 0;
    return result;
}

// clang-format off
#define EIGHT(X, high) X(high##0) X(high##1) X(high##2) X(high##3) X(high##4) X(high##5) X(high##6) X(high##7)
#define EACH_OCTAL(X) EIGHT(X, 000) EIGHT(X, 001) EIGHT(X, 002) EIGHT(X, 003) EIGHT(X, 004) \
                      EIGHT(X, 005) EIGHT(X, 006) EIGHT(X, 007) EIGHT(X, 010) EIGHT(X, 011)
#define DEFINE(slot) static int stand_in_##slot(PARAMETERS) { return pass_on(slot, ARGUMENTS); }
#define NAME(slot) stand_in_##slot,
EACH_OCTAL(DEFINE)
static const any_call stand_ins[SLOTS] = {EACH_OCTAL(NAME)};
// clang-format on

static int handles_made(const char *name) {
    static const struct {
        const char *word;
        int handles;
    } words[] = {{"Alloc", 1},       {"Create", 1},     {"Retain", 1}, {"LoadData", 1},
                 {"Instantiate", 1}, {"EndCapture", 1}, {"Free", -1},  {"Destroy", -1},
                 {"Release", -1},    {"Unload", -1}};
    for (int i = 0; i < COUNT_OF(words); i++) {
        if (strstr(name, words[i].word)) {
            return words[i].handles;
        }
    }
    return 0;
}

const char *__real_library_bind(void *library, const library_symbol *symbols, int count,
                                void *table);

const char *__wrap_library_bind(void *library, const library_symbol *symbols, int count,
                                void *table) {
    static int used;
    const char *lacking = __real_library_bind(library, symbols, count, table);
    for (int i = 0; i < count && !lacking; i++, used++) {
        assert(used < SLOTS);
        any_call *entry = (any_call *)((char *)table + symbols[i].offset);
        slots[used].name = symbols[i].name;
        slots[used].real = *entry;
        slots[used].handles = handles_made(symbols[i].name);
        /* Nothing can be done about a call that gives something back, or ends a capture. */
        slots[used].may_fail = slots[used].handles >= 0 && !strstr(symbols[i].name, "EndCapture");
        *entry = stand_ins[used];
    }
    return lacking;
}
