#include "server/auth.h"

#include <event2/buffer.h>
#include <strings.h>

#include "app/memory.h"

#define BEARER "Bearer "

/* Compares in constant time, which depends only on the lengths. */
bool auth_is_key(const server_options *options, strview given) {
    strview secret = strview_of(options->api_key);
    unsigned differs = given.length != secret.length;
    for (size_t i = 0; i < given.length; i++) {
        differs |= (unsigned char)(given.at[i] ^ secret.at[i % secret.length]);
    }
    return !differs;
}

bool auth_is_bearer(strview authorization) {
    return authorization.length >= strlen(BEARER) &&
           strncasecmp(authorization.at, BEARER, strlen(BEARER)) == 0;
}

static strview token_of(strview authorization) {
    return strview_trim_start(strview_from(authorization, strlen(BEARER)));
}

bool auth_has_key(const server_options *options, strview authorization) {
    return auth_is_bearer(authorization) && auth_is_key(options, token_of(authorization));
}

strview auth_credentials(strview authorization) {
    return auth_is_bearer(authorization) ? token_of(authorization) : authorization;
}

/* Returns the length of the head with its blank line, or 0 if it is incomplete. The first `seen`
 * bytes have been searched before. */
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

/* Removes the first line from `head`, and returns it with its line end. */
static strview take_line(strview *head) {
    strview line = {head->at, strview_find(*head, "\n") + 1};
    *head = strview_from(*head, line.length);
    return line;
}

/* `name` includes the colon. */
static bool is_header(strview line, const char *name) {
    return line.length > strlen(name) && strncasecmp(line.at, name, strlen(name)) == 0;
}

static bool announces_body(strview line) {
    return is_header(line, "Content-Length:") || is_header(line, "Transfer-Encoding:");
}

/* Empty if the line is another header. */
static strview value_of(strview line, const char *name) {
    return is_header(line, name)
               ? strview_trim_end(strview_trim_start(strview_from(line, strlen(name))))
               : strview_of("");
}

static bool is_keyless_upload(const server *s, strview head) {
    bool has_body = false;
    bool has_key = false;
    while (head.length > 0) {
        strview line = take_line(&head);
        has_body |= announces_body(line);
        has_key |= auth_has_key(&s->options, value_of(line, "Authorization:")) ||
                   auth_is_key(&s->options, value_of(line, KEY_HEADER ":"));
    }
    return has_body && !has_key;
}

static void drop_body(struct evbuffer *input, strview head) {
    buffer kept = {0};
    buffer_add(&kept, take_line(&head));
    buffer_add(&kept, strview_of("Connection: close\r\n"));
    while (head.length > 0) {
        strview line = take_line(&head);
        if (!announces_body(line) && !is_header(line, "Connection:")) {
            buffer_add(&kept, line);
        }
    }
    evbuffer_drain(input, evbuffer_get_length(input));
    strview text = buffer_view(&kept);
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
        strview head = {must(evbuffer_pullup(input, (ev_ssize_t)length)), length};
        if (is_keyless_upload(user, head)) {
            drop_body(input, head);
        }
    }
}

void auth_screen_next_request(server *s, struct bufferevent *socket) {
    if (s->options.api_key) {
        struct evbuffer *input = bufferevent_get_input(socket);
        /* libevent cannot take lines out of a frozen buffer, but it still enforces its limit on the
         * size of the head. */
        evbuffer_freeze(input, true);
        must(evbuffer_add_cb(input, on_input, s));
        /* A pipelined request may already be in the buffer. */
        on_input(input, &(struct evbuffer_cb_info){0}, s);
    }
}
