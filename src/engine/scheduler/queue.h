/* The unfinished sequences, oldest first. Any thread may add or cancel one; the thread that
 * advances does the rest. No callback runs under the lock. Adding, cancelling or ending a sequence
 * takes the same time however many wait. */
#ifndef FATA_ENGINE_SCHEDULER_QUEUE_H
#define FATA_ENGINE_SCHEDULER_QUEUE_H

#include <pthread.h>

#include "engine/scheduler/sequence.h"

typedef struct request_queue {
    pthread_mutex_t lock; /* Of the lists, the index and `closed`. */
    sequence *first, *last;
    sequence **chains; /* A hash table by the caller's request. */
    size_t chain_count;
    sequence *dead,
        **dead_end; /* Jobs that are known not to be live. They are still in the list. */
    bool closed;
    atomic_size_t count;
    atomic_bool changed; /* By an addition or a cancellation, so a run of steps should stop. */
    /* The first sequences of the list, which hold a slot each. */
    sequence *running[FATA_MAX_BATCH];
    int running_count;
} request_queue;

request_queue *queue_new(void);
/* Cancels every sequence, and refuses any more. */
void queue_shut(request_queue *q);
/* It must be empty. */
void queue_free(request_queue *q);

/* Takes a list of sequences, and frees it on failure. */
fata_status queue_add(request_queue *q, sequence *sequences, fata_error *err);
void queue_cancel(request_queue *q, const fata_request *request);
/* Ends the sequences that count `awaited` down. */
void queue_fail(request_queue *q, const wait_group *awaited, fata_status status,
                const fata_error *cause);

/* The oldest sequence that is not running, or NULL. */
sequence *queue_next_waiting(request_queue *q);
/* Takes out the sequences that are not live, as a list by `next_dead`. */
sequence *queue_take_dead(request_queue *q);

#endif
