#include "engine/scheduler/queue.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"

enum { FIRST_BUCKETS = 64 };

static job **bucket_of(const job_queue *q, const fata_request *request) {
    return &q->buckets[random_bits((uintptr_t)request, 0) % q->bucket_count];
}

static void enter_in_index(job_queue *q, job *j) {
    job **bucket = bucket_of(q, j->origin);
    j->next_in_bucket = *bucket;
    *bucket = j;
}

static void build_index(job_queue *q, size_t bucket_count) {
    free(q->buckets);
    q->buckets = xcalloc(bucket_count, sizeof(job *));
    q->bucket_count = bucket_count;
    for (job *j = q->first; j; j = j->next) {
        enter_in_index(q, j);
    }
}

static void append(job_queue *q, job *j) {
    j->previous = q->last;
    j->next = NULL;
    *(q->last ? &q->last->next : &q->first) = j;
    q->last = j;
    enter_in_index(q, j);
    if (++q->count > q->bucket_count) {
        build_index(q, 2 * q->bucket_count);
    }
}

static void take_out(job_queue *q, job *j) {
    *(j->previous ? &j->previous->next : &q->first) = j->next;
    *(j->next ? &j->next->previous : &q->last) = j->previous;
    job **link = bucket_of(q, j->origin);
    while (*link != j) {
        link = &(*link)->next_in_bucket;
    }
    *link = j->next_in_bucket;
    q->count--;
}

static void list_as_dead(job_queue *q, job *j) {
    if (!j->is_listed_dead) {
        j->is_listed_dead = true;
        *q->dead_end = j;
        q->dead_end = &j->next_dead;
    }
}

void queue_open(job_queue *q) {
    pthread_mutex_init(&q->lock, NULL);
    q->dead_end = &q->dead;
    build_index(q, FIRST_BUCKETS);
}

void queue_shut(job_queue *q) {
    pthread_mutex_lock(&q->lock);
    for (job *j = q->first; j; j = j->next) {
        j->cancelled = true;
        list_as_dead(q, j);
    }
    q->closed = true;
    pthread_mutex_unlock(&q->lock);
}

void queue_close(job_queue *q) {
    free(q->buckets);
    pthread_mutex_destroy(&q->lock);
}

void jobs_free(job *list) {
    while (list) {
        job *next = list->next;
        job_free(list);
        list = next;
    }
}

fata_status queue_add(job_queue *q, job *jobs, fata_error *err) {
    pthread_mutex_lock(&q->lock);
    bool closed = q->closed;
    while (jobs && !closed) {
        job *next = jobs->next;
        append(q, jobs);
        jobs = next;
        q->changed = true;
    }
    pthread_mutex_unlock(&q->lock);
    jobs_free(jobs);
    return closed ? FAIL(err, FATA_INVALID, "the model is being closed") : FATA_OK;
}

void queue_cancel(job_queue *q, const fata_request *request) {
    pthread_mutex_lock(&q->lock);
    for (job *j = *bucket_of(q, request); j; j = j->next_in_bucket) {
        if (j->origin == request) {
            j->cancelled = true;
            list_as_dead(q, j);
            q->changed = true;
        }
    }
    pthread_mutex_unlock(&q->lock);
}

void queue_fail(job_queue *q, const job_group *awaited, fata_status status,
                const fata_error *cause) {
    pthread_mutex_lock(&q->lock);
    for (job *j = q->first; j; j = j->next) {
        if (j->awaited == awaited) {
            job_fail(j, status, cause);
            list_as_dead(q, j);
        }
    }
    pthread_mutex_unlock(&q->lock);
}

job *queue_next_waiting(job_queue *q) {
    pthread_mutex_lock(&q->lock);
    job *j = q->running_count ? q->running[q->running_count - 1]->next : q->first;
    pthread_mutex_unlock(&q->lock);
    return j;
}

job *queue_take_dead(job_queue *q) {
    pthread_mutex_lock(&q->lock);
    int count = q->running_count;
    q->running_count = 0;
    for (int i = 0; i < count; i++) {
        if (job_is_live(q->running[i])) {
            q->running[q->running_count++] = q->running[i];
        } else {
            list_as_dead(q, q->running[i]);
        }
    }
    job *dead = q->dead;
    for (job *j = dead; j; j = j->next_dead) {
        take_out(q, j);
    }
    q->dead = NULL;
    q->dead_end = &q->dead;
    pthread_mutex_unlock(&q->lock);
    return dead;
}
