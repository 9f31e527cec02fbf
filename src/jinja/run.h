/* One parse or one rendering: its memory, its budgets and its first error.
 *
 * Errors are sticky. After the first, every function still returns a well-formed value, of any
 * kind, and buffers stop growing. So callers need check only in loops, through jinja_charge. */
#ifndef FATA_JINJA_RUN_H
#define FATA_JINJA_RUN_H

#include "base/arena.h"
#include "jinja/origin.h"

enum {
    JINJA_TEXT_LIMIT_BYTES = 64 << 20, /* The output, and any one string or list. */
    JINJA_MEMORY_LIMIT_BYTES = 512 << 20,
    JINJA_OPERATION_LIMIT = 200 * 1000 * 1000,
    JINJA_DEPTH_LIMIT = 512,
};

/* From 1, with columns in characters. Zero outside the template. */
typedef struct {
    int line, column;
} jinja_position;

typedef struct {
    arena arena;
    void *regions; /* A tsearch tree from addresses to origins. Other memory has ORIGIN_TEMPLATE. */
    size_t used_bytes, operations;
    int depth;
    jinja_position at; /* Where an error would be reported. */
    fata_status status;
    fata_error *err;
} jinja_run;

void jinja_run_free(jinja_run *run);

/* Records the error unless there is one already. */
PRINTF_LIKE(3) void jinja_fail(jinja_run *run, fata_status status, const char *format, ...);

static inline bool jinja_ok(const jinja_run *run) {
    return run->status == FATA_OK;
}

/* Counts work against the limit. An operation is about the cost of evaluating one node. Returns
 * false once the run has failed. */
bool jinja_charge(jinja_run *run, size_t operations);
/* Charges for one pass over a string. */
bool jinja_scan(jinja_run *run, size_t bytes);
/* Guards a recursion. Call jinja_leave only if this returned true. */
bool jinja_enter(jinja_run *run);
void jinja_leave(jinja_run *run);

/* Returns zeroed memory even past the limit, so use it only for sizes that the template's source
 * bounds. */
void *jinja_alloc(jinja_run *run, size_t bytes);

/* Bytes that grow in the run's arena. A zeroed one is empty. Pointers to older contents stay valid.
 */
typedef struct {
    char *bytes;
    uint8_t *origins; /* NULL while every byte has ORIGIN_TEMPLATE. */
    size_t length, capacity;
} jinja_buffer;

/* The bytes keep their origins. */
void jinja_append(jinja_run *run, jinja_buffer *to, const void *bytes, size_t length);
/* Appends newly made bytes, which get ORIGIN_TEMPLATE. */
void jinja_append_new(jinja_run *run, jinja_buffer *to, const void *bytes, size_t length);
void jinja_puts(jinja_run *run, jinja_buffer *to, const char *text);
void jinja_repeat(jinja_run *run, jinja_buffer *to, const void *bytes, size_t length,
                  int64_t times);
/* In the C locale, whatever the program's is. */
PRINTF_LIKE(3) void jinja_printf(jinja_run *run, jinja_buffer *to, const char *format, ...);

/* Origins are stored apart from the strings and looked up by address. So templates see the text
 * unchanged, and substrings need no bookkeeping. Code that rewrites characters must pass their
 * origins on with jinja_inherit. */

/* Gives an origin to a string that outlives the run. */
void jinja_declare_origin(jinja_run *run, const char *bytes, size_t length, text_origin origin);
/* The origins of a string's bytes, or NULL if all are the template's. */
const uint8_t *jinja_origins(const jinja_run *run, const void *bytes, size_t length);
/* Gives the bytes of `to` from offset `from` on the origin origins[at]. `origins` may be NULL. */
void jinja_inherit(jinja_run *run, jinja_buffer *to, size_t from, const uint8_t *origins,
                   size_t at);

#endif
