/* Messages between the ranks of an Open MPI job. The library is loaded at run time.
 *
 * A thread sends heartbeats to the other ranks, so a wait can tell a slow rank from a lost one.
 * After any failure this process abandons the job and never calls MPI again, because MPI may still
 * hold the buffers of a wait that gave up. The other ranks then miss its heartbeats and fail
 * too. */
#ifndef FATA_BASE_MPI_H
#define FATA_BASE_MPI_H

#include "base/error.h"

typedef struct {
    void *bytes;
    int64_t count;
    int peer;
    bool sends;
    void *request; /* The MPI_Request, while the message is in flight. */
} peer_message;

/* Initialises MPI unless the application has, and then finalizes it when the process exits. All
 * ranks must call this. Each call gives a new `*channel`, an MPI tag that is the same on all
 * ranks. */
fata_status mpi_join(int *rank, int *count, int *channel, fata_error *err);

/* Posts all messages and waits for them. Between two ranks, a channel's messages match in order. A
 * lost rank is always an error; unless `untimed`, so is a wait of ten minutes. */
fata_status mpi_exchange(int channel, peer_message *messages, int count, bool untimed,
                         fata_error *err);

/* Poll this while waiting for other ranks outside MPI, as on a GPU. It fails once a rank is lost or
 * the wait has lasted ten minutes. */
fata_status mpi_check(int64_t waiting_since_ns, fata_error *err);

/* Runs `work`, which may block on other ranks forever, on a new thread and watches it with
 * mpi_check. After a failure the thread may still be running, so nothing that it uses may be
 * freed. */
fata_status mpi_run_watched(void *(*work)(void *user), void *user, fata_error *err);

/* Stops the heartbeats and makes all later calls fail. */
void mpi_abandon(void);

#endif
