/* The unfinished jobs, oldest first. Any thread may add or cancel one; the thread that advances
 * does the rest. No callback runs under the lock. Adding, cancelling or ending a job takes the same
 * time however many wait. */
#ifndef FATA_ENGINE_SCHEDULER_QUEUE_H
#define FATA_ENGINE_SCHEDULER_QUEUE_H

#include <pthread.h>

#include "engine/scheduler/job.h"

typedef struct {
    pthread_mutex_t lock; /* Of the lists, the index and `closed`. */
    job *first, *last;
    job **buckets; /* A hash table by the caller's request. */
    size_t bucket_count;
    job *dead, **dead_end; /* Jobs that are known not to be live. They are still in the list. */
    bool closed;
    atomic_size_t count;
    atomic_bool changed; /* By an addition or a cancellation, so a run of steps should stop. */
    /* The first jobs of the list, which hold a slot each. */
    job *running[FATA_MAX_BATCH];
    int running_count;
} job_queue;

void queue_open(job_queue *q);
/* Cancels every job, and refuses any more. */
void queue_shut(job_queue *q);
/* It must be empty. */
void queue_close(job_queue *q);

/* Takes a list of jobs, and frees it on failure. */
fata_status queue_add(job_queue *q, job *jobs, fata_error *err);
void queue_cancel(job_queue *q, const fata_request *request);
/* Ends the jobs that count `awaited` down. */
void queue_fail(job_queue *q, const job_group *awaited, fata_status status,
                const fata_error *cause);

/* The oldest job that is not running, or NULL. */
job *queue_next_waiting(job_queue *q);
/* Takes out the jobs that are not live, as a list by `next_dead`. */
job *queue_take_dead(job_queue *q);

void jobs_free(job *list);

#endif
