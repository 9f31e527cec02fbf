/* Seeded inputs for a program on a device, and the float64 reference's results for them. Compiled
 * candidates are run against those, and timed on copies of the inputs. */
#ifndef FATA_COMPILE_REHEARSAL_H
#define FATA_COMPILE_REHEARSAL_H

#include "plan/backend.h"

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

/* Calls the program in each round that differs from the first for this graph, and fills an error
 * for each: the largest, over outputs and state, of the error's norm over the reference's. It is
 * infinite if a value is not finite where the reference's is, and 0 for a round that is left out.
 * Of a state only the appended elements count, and a change to any other is infinite. An argmax is
 * judged by the term that it chose. A round's reference is computed once. */
fata_status rehearsal_check(rehearsal *r, program *p, double errors[ROUND_COUNT], fata_error *err);

/* The time of one call, over so many copies of the plain inputs that none stays in a cache. */
fata_status rehearsal_time(rehearsal *r, program *p, double *ns, fata_error *err);

#endif
