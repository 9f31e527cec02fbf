#include "jinja/run.h"

#include <locale.h>
#include <search.h>
#include <string.h>

#include "base/strbuf.h"
#include "base/util.h"

typedef struct {
    uintptr_t start, end;
    uint8_t *origins;
} region;

static void leave_to_arena(void *key) {
    (void)key;
}

void jinja_run_free(jinja_run *run) {
    tdestroy(run->regions, leave_to_arena);
    arena_free(&run->arena);
}

void jinja_fail(jinja_run *run, fata_status status, const char *format, ...) {
    if (!jinja_ok(run)) {
        return;
    }
    strbuf message = {0};
    if (run->at.line) {
        strbuf_printf(&message, "line %d, column %d: ", run->at.line, run->at.column);
    }
    va_list args;
    va_start(args, format);
    strbuf_vprintf(&message, format, args);
    va_end(args);
    run->status = FAIL(run->err, status, "%s", message.text);
    strbuf_free(&message);
}

bool jinja_charge(jinja_run *run, size_t operations) {
    run->operations += operations;
    if (run->operations > JINJA_OPERATION_LIMIT) {
        jinja_fail(run, FATA_INVALID, "the template ran past the limit of %d operations",
                   JINJA_OPERATION_LIMIT);
    }
    return jinja_ok(run);
}

bool jinja_scan(jinja_run *run, size_t bytes) {
    return jinja_charge(run, 1 + bytes / 4);
}

bool jinja_enter(jinja_run *run) {
    if (run->depth >= JINJA_DEPTH_LIMIT) {
        jinja_fail(run, FATA_INVALID, "nesting is deeper than the limit of %d", JINJA_DEPTH_LIMIT);
    }
    if (!jinja_charge(run, 1)) {
        return false;
    }
    run->depth++;
    return true;
}

void jinja_leave(jinja_run *run) {
    run->depth--;
}

static bool charge_memory(jinja_run *run, size_t bytes) {
    run->used_bytes += bytes;
    if (run->used_bytes > JINJA_MEMORY_LIMIT_BYTES) {
        jinja_fail(run, FATA_INVALID, "the template needs more memory than the limit of %d MiB",
                   JINJA_MEMORY_LIMIT_BYTES >> 20);
    }
    return jinja_ok(run);
}

void *jinja_alloc(jinja_run *run, size_t bytes) {
    charge_memory(run, bytes);
    return arena_alloc(&run->arena, bytes, 1);
}

/* Overlapping regions compare equal, so the tree finds the region that contains an address. */
static int compare_regions(const void *a, const void *b) {
    const region *left = a;
    const region *right = b;
    return (left->start >= right->end) - (left->end <= right->start);
}

/* Allocates and registers the origins of `length` bytes, which must be above 0. Returns NULL if the
 * run has failed. */
static uint8_t *add_region(jinja_run *run, const char *bytes, size_t length) {
    if (!charge_memory(run, length + 2 * sizeof(region))) {
        return NULL;
    }
    region *added = ARENA_NEW(&run->arena, region, 1);
    *added = (region){(uintptr_t)bytes, (uintptr_t)bytes + length,
                      ARENA_NEW(&run->arena, uint8_t, length)};
    region **found = (region **)tsearch(added, &run->regions, compare_regions);
    if (!found) {
        jinja_fail(run, FATA_NO_MEMORY, "no memory to render the template");
        return NULL;
    }
    return (*found)->origins;
}

void jinja_declare_origin(jinja_run *run, const char *bytes, size_t length, text_origin origin) {
    uint8_t *origins = length && origin != ORIGIN_TEMPLATE ? add_region(run, bytes, length) : NULL;
    if (origins) {
        memset(origins, (int)origin, length);
    }
}

const uint8_t *jinja_origins(const jinja_run *run, const void *bytes, size_t length) {
    region key = {.start = (uintptr_t)bytes, .end = (uintptr_t)bytes + 1};
    region **found = length ? (region **)tfind(&key, &run->regions, compare_regions) : NULL;
    return found ? (*found)->origins + (key.start - (*found)->start) : NULL;
}

static bool reserve_origins(jinja_run *run, jinja_buffer *to) {
    if (!to->origins) {
        to->origins = add_region(run, to->bytes, to->capacity);
    }
    return to->origins;
}

void jinja_inherit(jinja_run *run, jinja_buffer *to, size_t from, const uint8_t *origins,
                   size_t at) {
    if (origins && from < to->length && reserve_origins(run, to)) {
        memset(to->origins + from, origins[at], to->length - from);
    }
}

static bool reserve(jinja_run *run, jinja_buffer *to, size_t added) {
    if (added > JINJA_TEXT_LIMIT_BYTES - to->length) {
        jinja_fail(run, FATA_INVALID, "the output or a value is larger than the limit of %d MiB",
                   JINJA_TEXT_LIMIT_BYTES >> 20);
        return false;
    }
    size_t needed = to->length + added;
    if (needed > to->capacity) {
        size_t capacity = MAX(MAX(needed, 2 * to->capacity), 32);
        if (!charge_memory(run, capacity)) {
            return false;
        }
        char *larger = arena_alloc(&run->arena, capacity, 1);
        to->bytes = to->length ? memcpy(larger, to->bytes, to->length) : larger;
        to->capacity = capacity;
        const uint8_t *origins = to->origins;
        to->origins = NULL;
        if (origins && reserve_origins(run, to)) {
            memcpy(to->origins, origins, to->length);
        }
    }
    return jinja_ok(run);
}

static void append(jinja_run *run, jinja_buffer *to, const void *bytes, const uint8_t *origins,
                   size_t length) {
    if (length && reserve(run, to, length)) {
        memcpy(to->bytes + to->length, bytes, length);
        if (origins && reserve_origins(run, to)) {
            memcpy(to->origins + to->length, origins, length);
        }
        to->length += length;
    }
}

void jinja_append(jinja_run *run, jinja_buffer *to, const void *bytes, size_t length) {
    append(run, to, bytes, jinja_origins(run, bytes, length), length);
}

void jinja_append_new(jinja_run *run, jinja_buffer *to, const void *bytes, size_t length) {
    append(run, to, bytes, NULL, length);
}

void jinja_puts(jinja_run *run, jinja_buffer *to, const char *text) {
    jinja_append_new(run, to, text, strlen(text));
}

void jinja_repeat(jinja_run *run, jinja_buffer *to, const void *bytes, size_t length,
                  int64_t times) {
    if (times <= 0 || length == 0) {
        return;
    }
    size_t total;
    reserve(run, to, __builtin_mul_overflow(length, times, &total) ? SIZE_MAX : total);
    const uint8_t *origins = jinja_origins(run, bytes, length);
    for (int64_t i = 0; i < times && jinja_ok(run); i++) {
        append(run, to, bytes, origins, length);
    }
}

void jinja_printf(jinja_run *run, jinja_buffer *to, const char *format, ...) {
    if (!jinja_charge(run, 16)) {
        return;
    }
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    locale_t callers = uselocale(plain);
    strbuf text = {0};
    va_list args;
    va_start(args, format);
    strbuf_vprintf(&text, format, args);
    va_end(args);
    uselocale(callers);
    freelocale(plain);
    jinja_append_new(run, to, text.text, text.length);
    strbuf_free(&text);
}
