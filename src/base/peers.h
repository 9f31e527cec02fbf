/* The processes of one model or loop, where each is a rank. All make the same calls in the same
 * order. Zeroed, it stands for a process that has every rank, and each call does the obvious. */
#ifndef FATA_BASE_PEERS_H
#define FATA_BASE_PEERS_H

#include "base/mpi.h"

typedef struct {
    int rank, count;
    int channel;
    unsigned neighbours; /* A bit for each rank on this host, this one too. */
} peers;

fata_status peers_open(peers *out, fata_error *err);

/* Whether the rank's memory and workers are in this process. */
static inline bool peers_hold(const peers *p, int rank) {
    return !p->count || p->rank == rank;
}

/* `all` has room for `bytes` of each rank. */
fata_status peers_gather(const peers *p, const void *own, int64_t bytes, void *all,
                         fata_error *err);
/* Gives all the `root`'s bytes. */
fata_status peers_broadcast(const peers *p, int root, void *data, int64_t bytes, fata_error *err);
/* The same from rank 0, which may take any time to send. */
fata_status peers_listen(const peers *p, void *data, int64_t bytes, fata_error *err);
/* Replaces the value by the least that any rank has. */
fata_status peers_least(const peers *p, int64_t *value, fata_error *err);
/* Leaves the flag set only if every rank has it so. */
fata_status peers_all(const peers *p, bool *flag, fata_error *err);
/* Fails unless all have this digest. `subject` completes "the ranks differ in ...". */
fata_status peers_agree(const peers *p, uint64_t digest, const char *subject, fata_error *err);

/* Returns the status of something that all ranks do together. A rank that has failed in it is out
 * of step, so the job is then abandoned. */
fata_status peers_settle(const peers *p, fata_status status);

#endif
