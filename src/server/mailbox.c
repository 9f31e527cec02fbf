#include "server/mailbox.h"

#include <errno.h>
#include <event2/buffer.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "app/buffer.h"
#include "app/log.h"
#include "app/memory.h"

enum { MAX_BACKLOG_BYTES = 128 << 10, MAX_SLEEPS = 100, SLEEP_US = 1000 };

/* The header of an entry in the queue. The entry's bytes follow it. */
typedef struct {
    mailbox_fn handle;
    void *target;
    int32_t number;
    size_t length;
} envelope;

struct mailbox {
    pthread_mutex_t lock; /* Guards `posted`. */
    struct evbuffer *staged, *posted, *taken;
    int unflushed_calls;
    int wake_fd;
    struct event *wake_event;
};

static void deliver(evutil_socket_t wake_fd, short what, void *user) {
    (void)what;
    mailbox *m = user;
    eventfd_read(wake_fd, &(eventfd_t){0});
    pthread_mutex_lock(&m->lock);
    evbuffer_add_buffer(m->taken, m->posted);
    pthread_mutex_unlock(&m->lock);
    for (envelope e; evbuffer_remove(m->taken, &e, sizeof e) > 0;) {
        const char *bytes = e.length ? must(evbuffer_pullup(m->taken, (ev_ssize_t)e.length)) : "";
        e.handle(e.target, e.number, (strview){bytes, e.length});
        evbuffer_drain(m->taken, e.length);
    }
}

mailbox *mailbox_new(struct event_base *base) {
    int wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wake_fd < 0) {
        log_line("cannot make an eventfd: %s", strerror(errno));
        return NULL;
    }
    mailbox *m = NEW(mailbox, 1);
    pthread_mutex_init(&m->lock, NULL);
    m->staged = must(evbuffer_new());
    m->posted = must(evbuffer_new());
    m->taken = must(evbuffer_new());
    m->wake_fd = wake_fd;
    m->wake_event = must(event_new(base, wake_fd, EV_READ | EV_PERSIST, deliver, m));
    event_add(m->wake_event, NULL);
    return m;
}

void mailbox_free(mailbox *m) {
    if (m) {
        event_free(m->wake_event);
        close(m->wake_fd);
        evbuffer_free(m->staged);
        evbuffer_free(m->posted);
        evbuffer_free(m->taken);
        pthread_mutex_destroy(&m->lock);
        free(m);
    }
}

static void enclose(struct evbuffer *entries, envelope e, strview bytes) {
    if (evbuffer_add(entries, &e, sizeof e) || evbuffer_add(entries, bytes.at, bytes.length)) {
        must(NULL);
    }
}

static void post_all(mailbox *m, struct evbuffer *entries) {
    pthread_mutex_lock(&m->lock);
    bool is_first = evbuffer_get_length(m->posted) == 0;
    evbuffer_add_buffer(m->posted, entries);
    pthread_mutex_unlock(&m->lock);
    if (is_first) {
        eventfd_write(m->wake_fd, 1);
    }
}

void mailbox_post(mailbox *m, mailbox_fn handle, void *target, int32_t number, strview bytes) {
    struct evbuffer *entry = must(evbuffer_new());
    enclose(entry, (envelope){handle, target, number, bytes.length}, bytes);
    post_all(m, entry);
    evbuffer_free(entry);
}

void mailbox_stage(mailbox *m, mailbox_fn handle, void *target, int32_t number, strview bytes) {
    enclose(m->staged, (envelope){handle, target, number, bytes.length}, bytes);
}

void mailbox_flush(mailbox *m) {
    m->unflushed_calls = 0;
    if (evbuffer_get_length(m->staged) > 0) {
        post_all(m, m->staged);
    }
}

void mailbox_flush_every(mailbox *m, int nth) {
    if (++m->unflushed_calls >= nth) {
        mailbox_flush(m);
    }
}

void mailbox_throttle(mailbox *m) {
    for (int sleeps = 0; sleeps < MAX_SLEEPS; sleeps++) {
        pthread_mutex_lock(&m->lock);
        size_t bytes = evbuffer_get_length(m->posted);
        pthread_mutex_unlock(&m->lock);
        if (bytes < MAX_BACKLOG_BYTES) {
            return;
        }
        usleep(SLEEP_US);
    }
}
