#include "server/workers.h"

#include <pthread.h>

#include "app/log.h"
#include "app/memory.h"

enum { JOB_THREADS = 4 };
/* Grammars and templates recurse deeply, and the default stack size depends on the user's
 * ulimit. */
enum { STACK_BYTES = 16 << 20 };

struct workers {
    fata_model *model;
    mailbox *mail;
    mailbox_fn on_prepared;
    void *user;
    pthread_t threads[1 + JOB_THREADS];
    int thread_count;

    pthread_mutex_t lock; /* Guards all fields below. */
    pthread_cond_t submitted, enqueued;
    bool has_requests, stops;
    worker_job *first, **end;
    fata_model_usage usage;
};

static void publish_usage(workers *w) {
    pthread_mutex_lock(&w->lock);
    fata_usage(w->model, &w->usage, NULL);
    pthread_mutex_unlock(&w->lock);
}

static bool await_requests(workers *w) {
    pthread_mutex_lock(&w->lock);
    while (!w->has_requests && !w->stops) {
        pthread_cond_wait(&w->submitted, &w->lock);
    }
    bool has_requests = w->has_requests;
    w->has_requests = false;
    pthread_mutex_unlock(&w->lock);
    return has_requests;
}

static void *run_model(void *user) {
    workers *w = user;
    publish_usage(w);
    fata_error err = {""};
    fata_status status = fata_prepare(w->model, &err);
    mailbox_post(w->mail, w->on_prepared, w->user, (int32_t)status, strview_of(err.message));
    while (await_requests(w)) {
        for (size_t unfinished = 1; unfinished > 0;) {
            /* An error is reported through each request that it ends. */
            fata_advance(w->model, &unfinished, NULL);
            mailbox_flush(w->mail);
            publish_usage(w);
            /* A small model on a GPU outruns the event loop. */
            mailbox_throttle(w->mail);
        }
    }
    return NULL;
}

static worker_job *await_job(workers *w) {
    pthread_mutex_lock(&w->lock);
    while (!w->first && !w->stops) {
        pthread_cond_wait(&w->enqueued, &w->lock);
    }
    worker_job *job = w->first;
    if (job && !(w->first = job->next)) {
        w->end = &w->first;
    }
    pthread_mutex_unlock(&w->lock);
    return job;
}

static void *run_jobs(void *user) {
    for (worker_job *job; (job = await_job(user));) {
        job->run(job->user);
    }
    return NULL;
}

workers *workers_start(fata_model *model, mailbox *mail, mailbox_fn on_prepared, void *user) {
    workers *w = NEW(workers, 1);
    *w = (workers){.model = model, .mail = mail, .on_prepared = on_prepared, .user = user};
    w->end = &w->first;
    w->usage.size = sizeof w->usage;
    pthread_mutex_init(&w->lock, NULL);
    pthread_cond_init(&w->submitted, NULL);
    pthread_cond_init(&w->enqueued, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int failure = 0;
    while (w->thread_count <= JOB_THREADS && !failure) {
        failure = pthread_create(&w->threads[w->thread_count], &attributes,
                                 w->thread_count < JOB_THREADS ? run_jobs : run_model, w);
        w->thread_count += !failure;
    }
    pthread_attr_destroy(&attributes);
    if (failure) {
        log_line("cannot start a thread: %s", strerror(failure));
        workers_stop(w);
        return NULL;
    }
    return w;
}

void workers_stop(workers *w) {
    if (!w) {
        return;
    }
    pthread_mutex_lock(&w->lock);
    w->stops = true;
    pthread_mutex_unlock(&w->lock);
    pthread_cond_broadcast(&w->submitted);
    pthread_cond_broadcast(&w->enqueued);
    for (int i = 0; i < w->thread_count; i++) {
        pthread_join(w->threads[i], NULL);
    }
    pthread_cond_destroy(&w->submitted);
    pthread_cond_destroy(&w->enqueued);
    pthread_mutex_destroy(&w->lock);
    free(w);
}

void workers_enqueue(workers *w, worker_job *job) {
    job->next = NULL;
    pthread_mutex_lock(&w->lock);
    *w->end = job;
    w->end = &job->next;
    pthread_mutex_unlock(&w->lock);
    pthread_cond_signal(&w->enqueued);
}

void workers_wake(workers *w) {
    pthread_mutex_lock(&w->lock);
    w->has_requests = true;
    pthread_mutex_unlock(&w->lock);
    pthread_cond_signal(&w->submitted);
}

fata_model_usage workers_usage(workers *w) {
    pthread_mutex_lock(&w->lock);
    fata_model_usage usage = w->usage;
    pthread_mutex_unlock(&w->lock);
    return usage;
}
