/* The server's threads other than the event loop's. The model's thread runs the engine. A few job
 * threads do work that would block the loop, such as tokenizing a long prompt. */
#ifndef FATA_SERVER_WORKERS_H
#define FATA_SERVER_WORKERS_H

#include "fata.h"
#include "server/mailbox.h"

typedef struct workers workers;

typedef struct worker_job {
    struct worker_job *next;
    void (*run)(void *user);
    void *user;
} worker_job;

/* The model's thread first compiles the kernels, and posts `on_prepared` with fata_prepare's status
 * and message. NULL on failure. */
workers *workers_start(fata_model *model, mailbox *mail, mailbox_fn on_prepared, void *user);
/* No job or request may be left. */
void workers_stop(workers *w);

/* The job must stay at its address until it runs. */
void workers_enqueue(workers *w, worker_job *job);
/* Tells the model's thread that a request was submitted. */
void workers_wake(workers *w);
/* Returns the engine's load as of the last fata_advance. */
fata_model_usage workers_usage(workers *w);

#endif
