/* Extents, outermost first, and what a tensor is to the program that uses it. */
#ifndef FATA_IR_SHAPE_H
#define FATA_IR_SHAPE_H

#include "base/dtype.h"
#include "base/strbuf.h"

enum { MAX_RANK = 6 };

/* Extents past `rank` are zero. */
typedef struct {
    int64_t rank;
    int64_t dims[MAX_RANK];
} shape;

#define SHAPE(...) ((shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})

typedef enum {
    ROLE_INPUT,  /* The caller's memory. */
    ROLE_WEIGHT, /* Constant. A back end that keeps its own copy chooses the layout. */
    ROLE_STEP,   /* One integer a row, from the step's descriptor. */
    ROLE_SCALAR, /* One integer, passed in place of an address. */
    ROLE_STATE,  /* A cache: [requests, positions, ...], kept from step to step. */
    ROLE_EDGE,   /* Passes from one kernel to others within a step. */
    ROLE_OUTPUT, /* The caller's memory, row-major. Kernels only write it. */
    ROLE_COUNT
} tensor_role;

typedef enum {
    STEP_TOKEN,
    STEP_POSITION,
    STEP_REQUEST,
    STEP_OUTPUT_ROW, /* One for each output of a prefill step. */
    STEP_FIELD_COUNT
} step_field;

extern const char *const role_names[ROLE_COUNT];
extern const char *const step_field_names[STEP_FIELD_COUNT];

int64_t shape_elements(const shape *s);
bool shape_equal(const shape *a, const shape *b);
/* As `bf16[2,3]`. */
void shape_print(dtype type, const shape *s, strbuf *out);

#endif
