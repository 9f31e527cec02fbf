/* Seeded inputs for a program on a device, and the float64 reference's results for them. Compiled
 * candidates are run against those, and timed on copies of the inputs. */
#ifndef FATA_COMPILE_REFERENCE_CHECK_H
#define FATA_COMPILE_REFERENCE_CHECK_H

#include "backend/backend.h"

typedef enum {
    ROUND_PLAIN, /* Values near 1, and contexts near their full length. */
    ROUND_LARGE, /* Inputs so large that attention's scores reach the hundreds. */
    ROUND_SHORT, /* Contexts so short that most splits are empty. */
    ROUND_COUNT
} rehearsal_round;

typedef struct rehearsal rehearsal;

/* `layouts` is any called µGraph of `g`. All three must outlive the rehearsal. */
rehearsal *rehearsal_new(const graph *g, const mugraph *layouts, backend *b, uint64_t seed);
void rehearsal_free(rehearsal *r);

/* The worst of the outputs and the state. Of a state only the appended elements count. An argmax is
 * judged by the term that it chose. */
typedef struct {
    double norm;   /* Of the error over the reference's, where both are finite. */
    double excess; /* That over what its type allows: see precision_allowed_error. */
    /* Elements that are not finite where the reference's are. INT64_MAX after a stray write. */
    int64_t spoilt;
} rehearsal_error;

/* Calls the program in each round that differs from the first for this graph, and fills an error
 * for each: zeros for a round that is left out. A round's reference is computed once. */
fata_status rehearsal_check(rehearsal *r, program *p, rehearsal_error errors[ROUND_COUNT],
                            fata_error *err);

/* Whether the error is allowed, or little more than that of the default kernels: a program may be
 * ill-conditioned, or overflow by its own definition. */
bool rehearsal_accepts(rehearsal_error own, rehearsal_error of_default);

/* The time of one call, over so many copies of the plain inputs that none stays in a cache. */
fata_status rehearsal_time(rehearsal *r, program *p, double *ns, fata_error *err);

#endif
