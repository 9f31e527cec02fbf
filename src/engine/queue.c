#include "engine/queue.h"

void queue_open(job_queue *q) {
    pthread_mutex_init(&q->lock, NULL);
    q->end = &q->first;
}

void queue_shut(job_queue *q) {
    pthread_mutex_lock(&q->lock);
    for (job *j = q->first; j; j = j->next) {
        j->cancelled = true;
    }
    q->closed = true;
    q->has_dead = true;
    pthread_mutex_unlock(&q->lock);
}

void queue_close(job_queue *q) {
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
    if (!closed) {
        for (*q->end = jobs; *q->end; q->end = &(*q->end)->next) {
            q->count++;
        }
        q->changed = true;
    }
    pthread_mutex_unlock(&q->lock);
    if (closed) {
        jobs_free(jobs);
        return FAIL(err, FATA_INVALID, "the model is being closed");
    }
    return FATA_OK;
}

void queue_cancel(job_queue *q, const fata_request *request) {
    pthread_mutex_lock(&q->lock);
    for (job *j = q->first; j; j = j->next) {
        if (j->origin == request) {
            j->cancelled = true;
            q->has_dead = true;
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
            q->has_dead = true;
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
    /* The list may be long, and most runs end no job. */
    bool has_dead = atomic_exchange(&q->has_dead, false);
    for (int i = 0; i < q->running_count; i++) {
        has_dead |= !job_is_live(q->running[i]);
    }
    if (!has_dead) {
        return NULL;
    }
    job *dead = NULL;
    job **dead_end = &dead;
    pthread_mutex_lock(&q->lock);
    q->running_count = 0;
    for (q->end = &q->first; *q->end;) {
        job *j = *q->end;
        if (job_is_live(j)) {
            if (j->slot != NO_SLOT) {
                q->running[q->running_count++] = j;
            }
            q->end = &j->next;
        } else {
            *q->end = j->next;
            q->count--;
            *dead_end = j;
            dead_end = &j->next;
        }
    }
    pthread_mutex_unlock(&q->lock);
    *dead_end = NULL;
    return dead;
}
