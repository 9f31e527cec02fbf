/* The reference check: runs a compiled program on seeded inputs, and compares its results with the
 * float64 reference interpreter's. It also times programs on copies of those inputs. */
#ifndef FATA_COMPILE_REFERENCE_CHECK_H
#define FATA_COMPILE_REFERENCE_CHECK_H

#include "backend/backend.h"

typedef enum {
    ROUND_PLAIN, /* Values near 1, and contexts near their full length. */
    ROUND_LARGE, /* Inputs so large that attention's scores reach the hundreds. */
    ROUND_SHORT, /* Contexts so short that most splits are empty. */
    ROUND_COUNT
} check_round;

typedef struct reference_check reference_check;

/* `layouts` is any called µGraph of `g`. All three must outlive the result. */
reference_check *reference_check_new(const graph *g, const mugraph *layouts, backend *b,
                                     uint64_t seed);
void reference_check_free(reference_check *r);

/* The worst error among the outputs and the state. Only a state's appended elements count. An
 * argmax is judged by the term that it chose. */
typedef struct {
    double norm;   /* The error's norm over the reference's norm, where both are finite. */
    double excess; /* `norm` over what precision_allowed_error allows. */
    /* Elements that are not finite where the reference's are. INT64_MAX after a stray write. */
    int64_t spoilt;
} check_error;

/* Calls the program in each round that differs from the first for this graph, and fills an error
 * for each: zeros for a round that is left out. A round's reference is computed once. */
fata_status reference_check_run(reference_check *r, program *p, check_error errors[ROUND_COUNT],
                                fata_error *err);

/* Whether the error is allowed, or little more than that of the default kernels: a program may be
 * ill-conditioned, or overflow by its own definition. */
bool reference_check_accepts(check_error own, check_error of_default);

/* The time of one call, over so many copies of the plain inputs that none stays in a cache. */
fata_status reference_check_time(reference_check *r, program *p, double *ns, fata_error *err);

#endif
