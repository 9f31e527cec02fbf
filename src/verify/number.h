/* The numbers that the verifier computes with: in finite fields to prove two things equal, and in
 * float64 to confirm that they differ. Integers are exact in both. */
#ifndef FATA_VERIFY_NUMBER_H
#define FATA_VERIFY_NUMBER_H

#include "ir/ops.h"
#include "verify/field.h"

typedef enum {
    NUMBER_UNDEFINED, /* As after a division by 0. It spreads to every result. */
    NUMBER_WHOLE,     /* A known integer, of either type. It has its residues too. */
    NUMBER_REAL,
    /* The rest occur in the fields only. */
    NUMBER_MINUS_INFINITY,
    NUMBER_LOGARITHM, /* `q` holds the residue modulo p of its exponential. */
    NUMBER_CHOICE,    /* An argmax's unknown result. `q` holds the residue of its largest term. */
} number_kind;

typedef struct {
    union {
        uint64_t p; /* The residue that is compared. */
        double real;
    };
    uint64_t q; /* The residue that an exponential reads. */
    uint8_t kind;
    bool after_exp; /* Then `q` no longer follows from the value alone. */
    bool is_top;    /* The result of OP_MAX. */
    uint32_t form;  /* How it was made (see laws.h), or 0. */
} number;

#define UNDEFINED ((number){.kind = NUMBER_UNDEFINED})

static inline number number_whole(int64_t value) {
    /* Larger ones could not be read back from their residue. */
    if (value >> 59 != 0 && value >> 59 != -1) {
        return UNDEFINED;
    }
    return (number){.p = field_from_integer(FIELD_P, value),
                    .q = field_from_integer(FIELD_Q, value),
                    .kind = NUMBER_WHOLE};
}

static inline int64_t number_integer(number x) {
    return x.p > field_order(FIELD_Q) ? -(int64_t)field_negate(FIELD_P, x.p) : (int64_t)x.p;
}

/* A reducer's state. It starts zeroed. */
typedef struct {
    int64_t count; /* Of terms that took part. */
    bool offered, undefined;
    number top, chosen, total, weighted;
    const number *weight; /* Unless NULL, how many times the next term counts in a sum. */
} number_accumulator;

typedef struct world world;

typedef struct {
    /* A real input's element, from random bits. */
    number (*draw)(const world *w, uint64_t bits);
    number (*constant)(world *w, double value);
    /* Gets no undefined operand. OP_CAST is the cast to an integer. */
    number (*apply)(world *w, op_kind op, const number *args);
    number (*dot)(world *w, const number *a, const number *b, int64_t count);
    void (*reduce)(world *w, op_kind op, number_accumulator *f, number term, number value);
    number (*reduced)(world *w, op_kind op, const number_accumulator *f);
    bool (*same)(number a, number b);
    bool is_exact; /* It computes in the finite fields. */
} arithmetic;

extern const arithmetic field_arithmetic, float_arithmetic;

/* For numbers of float_arithmetic. */
double number_as_real(number x);

#endif
