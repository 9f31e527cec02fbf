#include "server/state.h"

#include <event2/http.h>
#include <event2/listener.h>

#include "app/log.h"

void server_check_idle(server *s) {
    if (s->is_stopping && s->exchanges == 0 && s->generations == 0) {
        event_base_loopbreak(s->base);
    }
}

/* Removing the signal events restores the default action, so a second signal ends the program. */
void server_begin_stopping(server *s) {
    s->is_stopping = true;
    for (int i = 0; i < STOP_SIGNALS; i++) {
        event_del(s->signals[i]);
    }
    /* This refuses new clients at once. The listener is not freed, since a pending resume_accepting
     * may still point to it. */
    evconnlistener_set_cb(evhttp_bound_socket_get_listener(s->listener), NULL, NULL);
    evconnlistener_disable(evhttp_bound_socket_get_listener(s->listener));
    shutdown(evhttp_bound_socket_get_fd(s->listener), SHUT_RD);
    server_check_idle(s);
}

void server_fail(server *s, strview cause) {
    log_line("%.*s", (int)cause.length, cause.at);
    s->has_failed = true;
    server_begin_stopping(s);
}

void server_note_failure(server *s, strview cause) {
    if (s->options.ends_on_failure && !s->has_failed) {
        server_fail(s, cause);
    }
}
