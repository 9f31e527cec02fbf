/* A queue of callbacks, which any thread can post and the event loop's thread runs in order. */
#ifndef FATA_SERVER_MAILBOX_H
#define FATA_SERVER_MAILBOX_H

#include <event2/event.h>

#include "app/text.h"

typedef struct mailbox mailbox;

/* The bytes are not aligned, and last only for the call. */
typedef void (*mailbox_fn)(void *target, int32_t number, strview bytes);

/* NULL on failure. */
mailbox *mailbox_new(struct event_base *base);
void mailbox_free(mailbox *m);

/* Queues a call of `handle` with a copy of the bytes. It never waits for the event loop. */
void mailbox_post(mailbox *m, mailbox_fn handle, void *target, int32_t number, strview bytes);

/* The next three are for one thread alone, which has many small callbacks at a time. Staging takes
 * no lock and wakes nobody. Flushing posts all that is staged. */
void mailbox_stage(mailbox *m, mailbox_fn handle, void *target, int32_t number, strview bytes);
void mailbox_flush(mailbox *m);
/* Flushes if this is the `nth` call since the last flush. */
void mailbox_flush_every(mailbox *m, int nth);

/* Backpressure: sleeps while the queue is long, but for at most 100 ms. */
void mailbox_throttle(mailbox *m);

#endif
