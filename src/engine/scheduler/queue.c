#include "engine/scheduler/queue.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"

enum { FIRST_CHAINS = 64 };

static sequence **chain_of(const request_queue *q, const fata_request *request) {
    return &q->chains[random_bits((uintptr_t)request, 0) % q->chain_count];
}

static void enter_in_index(request_queue *q, sequence *seq) {
    sequence **chain = chain_of(q, seq->origin);
    seq->next_in_chain = *chain;
    *chain = seq;
}

static void build_index(request_queue *q, size_t chain_count) {
    free(q->chains);
    q->chains = xcalloc(chain_count, sizeof(sequence *));
    q->chain_count = chain_count;
    for (sequence *seq = q->first; seq; seq = seq->next) {
        enter_in_index(q, seq);
    }
}

static void append(request_queue *q, sequence *seq) {
    seq->previous = q->last;
    seq->next = NULL;
    *(q->last ? &q->last->next : &q->first) = seq;
    q->last = seq;
    enter_in_index(q, seq);
    if (++q->count > q->chain_count) {
        build_index(q, 2 * q->chain_count);
    }
}

static void take_out(request_queue *q, sequence *seq) {
    *(seq->previous ? &seq->previous->next : &q->first) = seq->next;
    *(seq->next ? &seq->next->previous : &q->last) = seq->previous;
    sequence **link = chain_of(q, seq->origin);
    while (*link != seq) {
        link = &(*link)->next_in_chain;
    }
    *link = seq->next_in_chain;
    q->count--;
}

static void list_as_dead(request_queue *q, sequence *seq) {
    if (!seq->is_listed_dead) {
        seq->is_listed_dead = true;
        *q->dead_end = seq;
        q->dead_end = &seq->next_dead;
    }
}

request_queue *queue_new(void) {
    request_queue *q = xcalloc(1, sizeof *q);
    pthread_mutex_init(&q->lock, NULL);
    q->dead_end = &q->dead;
    build_index(q, FIRST_CHAINS);
    return q;
}

void queue_shut(request_queue *q) {
    pthread_mutex_lock(&q->lock);
    for (sequence *seq = q->first; seq; seq = seq->next) {
        seq->cancelled = true;
        list_as_dead(q, seq);
    }
    q->closed = true;
    pthread_mutex_unlock(&q->lock);
}

void queue_free(request_queue *q) {
    free(q->chains);
    pthread_mutex_destroy(&q->lock);
    free(q);
}

fata_status queue_add(request_queue *q, sequence *sequences, fata_error *err) {
    pthread_mutex_lock(&q->lock);
    bool closed = q->closed;
    while (sequences && !closed) {
        sequence *next = sequences->next;
        append(q, sequences);
        sequences = next;
        q->changed = true;
    }
    pthread_mutex_unlock(&q->lock);
    sequence_free_list(sequences);
    return closed ? FAIL(err, FATA_INVALID, "the model is being closed") : FATA_OK;
}

void queue_cancel(request_queue *q, const fata_request *request) {
    pthread_mutex_lock(&q->lock);
    for (sequence *seq = *chain_of(q, request); seq; seq = seq->next_in_chain) {
        if (seq->origin == request) {
            seq->cancelled = true;
            list_as_dead(q, seq);
            q->changed = true;
        }
    }
    pthread_mutex_unlock(&q->lock);
}

void queue_fail(request_queue *q, const wait_group *awaited, fata_status status,
                const fata_error *cause) {
    pthread_mutex_lock(&q->lock);
    for (sequence *seq = q->first; seq; seq = seq->next) {
        if (seq->awaited == awaited) {
            sequence_fail(seq, status, cause);
            list_as_dead(q, seq);
        }
    }
    pthread_mutex_unlock(&q->lock);
}

sequence *queue_next_waiting(request_queue *q) {
    pthread_mutex_lock(&q->lock);
    sequence *seq = q->running_count ? q->running[q->running_count - 1]->next : q->first;
    pthread_mutex_unlock(&q->lock);
    return seq;
}

sequence *queue_take_dead(request_queue *q) {
    pthread_mutex_lock(&q->lock);
    int count = q->running_count;
    q->running_count = 0;
    for (int i = 0; i < count; i++) {
        if (sequence_is_live(q->running[i])) {
            q->running[q->running_count++] = q->running[i];
        } else {
            list_as_dead(q, q->running[i]);
        }
    }
    sequence *dead = q->dead;
    for (sequence *seq = dead; seq; seq = seq->next_dead) {
        take_out(q, seq);
    }
    q->dead = NULL;
    q->dead_end = &q->dead;
    pthread_mutex_unlock(&q->lock);
    return dead;
}
