#include "server/gate.h"

#include <errno.h>
#include <event2/buffer.h>
#include <fcntl.h>
#include <strings.h>
#include <unistd.h>

#include "server/access.h"

enum { DISCARD_BYTES = 64 << 10 };

/* The length of the head with its blank line, or 0 if that has not come. The first `seen` bytes
 * have been searched before. */
static size_t head_length(struct evbuffer *input, size_t seen) {
    static const char *const ends[] = {"\n\r\n", "\n\n"};
    struct evbuffer_ptr start;
    evbuffer_ptr_set(input, &start, seen > 2 ? seen - 2 : 0, EVBUFFER_PTR_SET);
    size_t length = 0;
    for (size_t i = 0; i < sizeof ends / sizeof *ends; i++) {
        ev_ssize_t at = evbuffer_search(input, ends[i], strlen(ends[i]), &start).pos;
        if (at >= 0 && (length == 0 || (size_t)at < length)) {
            length = (size_t)at + strlen(ends[i]);
        }
    }
    return length;
}

/* With its line end. */
static slice take_line(slice *head) {
    slice line = {head->at, slice_find(*head, "\n") + 1};
    *head = slice_from(*head, line.length);
    return line;
}

/* `name` has its colon. */
static bool is_header(slice line, const char *name) {
    return line.length > strlen(name) && strncasecmp(line.at, name, strlen(name)) == 0;
}

static bool announces_body(slice line) {
    return is_header(line, "Content-Length:") || is_header(line, "Transfer-Encoding:");
}

static bool is_keyless_upload(const server *s, slice head) {
    static const char name[] = "Authorization:";
    bool has_body = false;
    bool has_key = false;
    while (head.length > 0) {
        slice line = take_line(&head);
        has_body |= announces_body(line);
        if (is_header(line, name)) {
            slice value = slice_trim_end(slice_trim_start(slice_from(line, strlen(name))));
            has_key |= access_has_key(&s->options, value);
        }
    }
    return has_body && !has_key;
}

static void drop_body(struct evbuffer *input, slice head) {
    buffer kept = {0};
    text_add(&kept, take_line(&head));
    text_add(&kept, slice_of("Connection: close\r\n"));
    while (head.length > 0) {
        slice line = take_line(&head);
        if (!announces_body(line) && !is_header(line, "Connection:")) {
            text_add(&kept, line);
        }
    }
    evbuffer_drain(input, evbuffer_get_length(input));
    slice text = text_view(&kept);
    if (evbuffer_prepend(input, text.at, text.length) != 0) {
        must(NULL);
    }
    buffer_close(&kept);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *user) {
    size_t length = head_length(input, change->orig_size);
    if (length > 0) {
        evbuffer_remove_cb(input, on_input, user);
        evbuffer_unfreeze(input, true);
        slice head = {must(evbuffer_pullup(input, (ev_ssize_t)length)), length};
        if (is_keyless_upload(user, head)) {
            drop_body(input, head);
        }
    }
}

void gate_await_request(server *s, struct bufferevent *socket) {
    if (s->options.api_key) {
        struct evbuffer *input = bufferevent_get_input(socket);
        /* libevent reads no line from a frozen buffer, but still refuses a head that is too long.
         */
        evbuffer_freeze(input, true);
        must(evbuffer_add_cb(input, on_input, s));
        /* The request may have been sent ahead. */
        on_input(input, &(struct evbuffer_cb_info){0}, s);
    }
}

static void discard(evutil_socket_t socket, short what, void *user) {
    server *s = user;
    char bytes[DISCARD_BYTES];
    ssize_t length = what & EV_READ ? read(socket, bytes, sizeof bytes) : 0;
    bool is_open = length > 0 || (length < 0 && errno == EAGAIN);
    if (!is_open || event_base_once(s->base, socket, EV_READ, discard, s,
                                    &(struct timeval){.tv_sec = s->options.idle_seconds}) != 0) {
        close(socket);
    }
}

void gate_linger(server *s, struct bufferevent *socket) {
    /* libevent shuts the sending half and closes its descriptor. A copy keeps the other half. */
    int copy = fcntl(bufferevent_getfd(socket), F_DUPFD_CLOEXEC, 0);
    if (copy >= 0) {
        discard(copy, EV_READ, s);
    }
}
