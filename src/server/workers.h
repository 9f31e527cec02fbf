/* The threads beside the event loop's. One owns the model. A few others run errands that would
 * hold the loop up, such as encoding a long prompt. */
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

/* `on_prepared` is posted with fata_prepare's status and message. NULL on failure. */
workers *workers_start(fata_model *model, mailbox *mail, mailbox_fn on_prepared, void *user);
/* No errand or request may be left. */
void workers_stop(workers *w);

/* The errand must stay in place until it runs. */
void workers_enqueue(workers *w, worker_job *job);
/* Tells the model's thread that a request was submitted. */
void workers_wake(workers *w);
/* As of the last fata_advance. */
fata_model_usage workers_usage(workers *w);

#endif
