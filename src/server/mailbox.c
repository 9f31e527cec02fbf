#include "server/mailbox.h"

#include <errno.h>
#include <event2/buffer.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { ROOM_BYTES = 128 << 10, MOST_NAPS = 100, NAP_US = 1000 };

/* Its bytes follow it. */
typedef struct {
    letter_fn handle;
    void *target;
    int32_t number;
    size_t length;
} letter;

struct mailbox {
    pthread_mutex_t lock; /* Of `posted`. */
    struct evbuffer *posted, *taken;
    int bell;
    struct event *rung;
};

static void deliver(evutil_socket_t bell, short what, void *user) {
    (void)what;
    mailbox *m = user;
    eventfd_read(bell, &(eventfd_t){0});
    pthread_mutex_lock(&m->lock);
    evbuffer_add_buffer(m->taken, m->posted);
    pthread_mutex_unlock(&m->lock);
    for (letter l; evbuffer_remove(m->taken, &l, sizeof l) > 0;) {
        const char *bytes = l.length ? must(evbuffer_pullup(m->taken, (ev_ssize_t)l.length)) : "";
        l.handle(l.target, l.number, (slice){bytes, l.length});
        evbuffer_drain(m->taken, l.length);
    }
}

mailbox *mailbox_new(struct event_base *base) {
    int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (bell < 0) {
        say("cannot make an eventfd: %s", strerror(errno));
        return NULL;
    }
    mailbox *m = NEW(mailbox, 1);
    pthread_mutex_init(&m->lock, NULL);
    m->posted = must(evbuffer_new());
    m->taken = must(evbuffer_new());
    m->bell = bell;
    m->rung = must(event_new(base, bell, EV_READ | EV_PERSIST, deliver, m));
    event_add(m->rung, NULL);
    return m;
}

void mailbox_free(mailbox *m) {
    if (m) {
        event_free(m->rung);
        close(m->bell);
        evbuffer_free(m->posted);
        evbuffer_free(m->taken);
        pthread_mutex_destroy(&m->lock);
        free(m);
    }
}

void mailbox_post(mailbox *m, letter_fn handle, void *target, int32_t number, slice bytes) {
    letter l = {handle, target, number, bytes.length};
    pthread_mutex_lock(&m->lock);
    bool is_first = evbuffer_get_length(m->posted) == 0;
    if (evbuffer_add(m->posted, &l, sizeof l) || evbuffer_add(m->posted, bytes.at, bytes.length)) {
        must(NULL);
    }
    pthread_mutex_unlock(&m->lock);
    if (is_first) {
        eventfd_write(m->bell, 1);
    }
}

void mailbox_await_room(mailbox *m) {
    for (int naps = 0; naps < MOST_NAPS; naps++) {
        pthread_mutex_lock(&m->lock);
        size_t bytes = evbuffer_get_length(m->posted);
        pthread_mutex_unlock(&m->lock);
        if (bytes < ROOM_BYTES) {
            return;
        }
        usleep(NAP_US);
    }
}
