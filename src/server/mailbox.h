/* Carries messages, in order, from any thread to that of the event loop. */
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

/* Copies the bytes. It waits only for other copies, never for a letter to be handled. */
void mailbox_post(mailbox *m, mailbox_fn handle, void *target, int32_t number, strview bytes);

/* For a thread that may post faster than letters are handled. It waits for at most 100 ms. */
void mailbox_throttle(mailbox *m);

#endif
