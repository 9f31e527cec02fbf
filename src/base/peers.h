/* Collective operations among the processes of a tensor-parallel model or loop, with one rank in
 * each process. All ranks must make the same calls in the same order. A zeroed struct stands for a
 * single process that holds every rank, and its collectives send nothing. */
#ifndef FATA_BASE_PEERS_H
#define FATA_BASE_PEERS_H

#include "base/mpi.h"

typedef struct {
    int rank, count;
    int channel;
    unsigned neighbours; /* A bit for each rank on this host, including this rank. */
} peers;

fata_status peers_open(peers *out, fata_error *err);

/* Whether the rank's memory and workers are in this process. */
static inline bool peers_hold(const peers *p, int rank) {
    return !p->count || p->rank == rank;
}

/* All-gather. `all` must hold `bytes` for each rank. */
fata_status peers_gather(const peers *p, const void *own, int64_t bytes, void *all,
                         fata_error *err);
/* Copies the `root` rank's data to all ranks. */
fata_status peers_broadcast(const peers *p, int root, void *data, int64_t bytes, fata_error *err);
/* A broadcast from rank 0 with no time-out, for ranks that wait for their next command. */
fata_status peers_listen(const peers *p, void *data, int64_t bytes, fata_error *err);
/* All-reduce with the minimum. */
fata_status peers_least(const peers *p, int64_t *value, fata_error *err);
/* All-reduce with logical and. */
fata_status peers_all(const peers *p, bool *flag, fata_error *err);
/* Fails unless all ranks pass the same digest. `subject` completes "the ranks differ in ...". */
fata_status peers_agree(const peers *p, uint64_t digest, const char *subject, fata_error *err);

/* Pass this the status of work that all ranks do together; it returns the status unchanged. A rank
 * that failed would miss later collectives, so a failure abandons the job. */
fata_status peers_settle(const peers *p, fata_status status);

#endif
