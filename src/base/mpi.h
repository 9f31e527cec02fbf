/* This process's place in a job of Open MPI, which is loaded at run time.
 *
 * A thread tells the other ranks that this one lives, so a wait can tell a slow rank from a lost
 * one. After any failure the job is abandoned for good: MPI may still hold the buffers of a wait
 * that gave up, and so it is never called again. The others then find this rank silent. */
#ifndef FATA_BASE_MPI_H
#define FATA_BASE_MPI_H

#include "base/error.h"

typedef struct {
    void *bytes;
    int64_t count;
    int peer;
    bool sends;
    void *request; /* MPI's, while it is under way. */
} peer_message;

/* Starts MPI, unless the caller has, and ends it when the process exits. All ranks call this. Each
 * call gives a new `*channel`, the same on all. */
fata_status mpi_join(int *rank, int *count, int *channel, fata_error *err);

/* Between two ranks, a channel's messages pair up in order. Unless `untimed`, even a rank that
 * lives has only ten minutes to answer. */
fata_status mpi_exchange(int channel, peer_message *messages, int count, bool untimed,
                         fata_error *err);

/* For a wait on something else. It fails once a rank has fallen silent, or at that same limit. */
fata_status mpi_check(int64_t waiting_since_ns, fata_error *err);

/* Runs work that waits for other ranks with no limit of its own. After a failure it may still be
 * running, so all that it uses must be left alone. */
fata_status mpi_run_watched(void *(*work)(void *user), void *user, fata_error *err);

void mpi_abandon(void);

#endif
