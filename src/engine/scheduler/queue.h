/* The queue of unfinished sequences, running and waiting, oldest first. Any thread may add or
 * cancel one, and the thread that calls fata_advance does the rest. No callback runs under the
 * lock. Adding, cancelling or ending a sequence takes constant time, however many are waiting. */
#ifndef FATA_ENGINE_SCHEDULER_QUEUE_H
#define FATA_ENGINE_SCHEDULER_QUEUE_H

#include <pthread.h>

#include "engine/scheduler/sequence.h"

typedef struct request_queue {
    pthread_mutex_t lock; /* Guards the lists, the hash table and `closed`. */
    sequence *first, *last;
    sequence **chains; /* A hash table from the caller's request to its sequence. */
    size_t chain_count;
    /* Sequences that have ended or were cancelled. They stay in the list until queue_take_dead. */
    sequence *dead, **dead_end;
    bool closed;
    atomic_size_t count;
    atomic_bool changed; /* Set on adding or cancelling, to cut a run of steps short. */
    /* The running sequences, which are the first of the list. Each holds a slot of the KV cache. */
    sequence *running[FATA_MAX_BATCH];
    int running_count;
} request_queue;

request_queue *queue_new(void);
/* Cancels every sequence, and refuses any more. */
void queue_shut(request_queue *q);
/* The queue must be empty. */
void queue_free(request_queue *q);

/* Takes ownership of a list of sequences that `next` links, and frees it on failure. */
fata_status queue_add(request_queue *q, sequence *sequences, fata_error *err);
void queue_cancel(request_queue *q, const fata_request *request);
/* Fails every sequence of this wait group. */
void queue_fail(request_queue *q, const wait_group *awaited, fata_status status,
                const fata_error *cause);

/* The oldest sequence that is not running, or NULL. */
sequence *queue_next_waiting(request_queue *q);
/* Removes the sequences that have ended or were cancelled, and returns them linked by
 * `next_dead`. */
sequence *queue_take_dead(request_queue *q);

#endif
