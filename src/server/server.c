#include "server/server.h"

#include <errno.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <sys/resource.h>

#include "app/log.h"
#include "app/memory.h"
#include "server/access.h"
#include "server/auth.h"
#include "server/routes.h"

enum { MAX_HEADER_BYTES = 64 << 10, UNSENT_BYTES = 32 << 10, ACCEPT_PAUSE_US = 100000 };
/* libevent refuses an oversized body with an HTML page of its own. Its limit is set this much above
 * ours, so that most oversized bodies get an error in the API's format instead. */
enum { BODY_MARGIN_BYTES = 16 << 20 };

static const int stop_signals[STOP_SIGNALS] = {SIGINT, SIGTERM};

static void resume_accepting(evutil_socket_t socket, short what, void *listener) {
    (void)socket, (void)what;
    evconnlistener_enable(listener);
}

/* When descriptors run out, a waiting client keeps the socket readable and the loop would spin. So
 * the listener pauses for a moment, while open streams carry on. */
static void on_accept_error(struct evconnlistener *listener, void *http) {
    (void)http;
    log_line("cannot accept a connection: %s", strerror(errno));
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener,
                    &(struct timeval){.tv_usec = ACCEPT_PAUSE_US});
}

static bool listen_on(server *s) {
    const server_options *o = &s->options;
    char port[16];
    snprintf(port, sizeof port, "%d", o->port);
    struct addrinfo *found;
    int failure =
        getaddrinfo(o->host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (failure) {
        return FAILURE("cannot find the host '%s': %s", o->host, gai_strerror(failure));
    }
    struct evconnlistener *listener = NULL;
    for (const struct addrinfo *a = found; a && !listener; a = a->ai_next) {
        listener = evconnlistener_new_bind(
            s->base, NULL, NULL, LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC,
            SOMAXCONN, a->ai_addr, (int)a->ai_addrlen);
        failure = errno;
    }
    freeaddrinfo(found);
    if (!listener) {
        return FAILURE("cannot listen on %s, port %d: %s", o->host, o->port, strerror(failure));
    }
    /* Connections inherit both options. With Nagle's algorithm, each token would wait for the
     * previous one to be acknowledged. */
    setsockopt(evconnlistener_get_fd(listener), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* Without this limit the kernel buffers megabytes, and a client that reads them slowly would
     * look stalled to the write timeout. */
    setsockopt(evconnlistener_get_fd(listener), IPPROTO_TCP, TCP_NOTSENT_LOWAT,
               &(int){UNSENT_BYTES}, sizeof(int));
    evconnlistener_set_error_cb(listener, on_accept_error);
    s->listener = must(evhttp_bind_listener(s->http, listener));
    return true;
}

static struct bufferevent *open_connection(struct event_base *base, void *user) {
    struct bufferevent *socket = must(bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE));
    auth_screen_next_request(user, socket);
    return socket;
}

static void on_libevent_message(int severity, const char *message) {
    (void)severity;
    log_line("%s", message);
}

/* Each client takes a descriptor, and the usual soft limit is 1,024. */
static void allow_many_descriptors(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

server *server_open(const server_options *options) {
    server *s = NEW(server, 1);
    s->options = *options;
    allow_many_descriptors();
    event_set_log_callback(on_libevent_message);
    s->base = event_base_new();
    if (!s->base) {
        log_line("cannot make an event loop: %s", strerror(errno));
        free(s);
        return NULL;
    }
    s->http = must(evhttp_new(s->base));
    evhttp_set_bevcb(s->http, open_connection, s);
    evhttp_set_gencb(s->http, routes_dispatch, s);
    evhttp_set_allowed_methods(s->http, UINT16_MAX);
    evhttp_set_default_content_type(s->http, NULL);
    evhttp_set_timeout(s->http, options->idle_seconds);
    evhttp_set_max_headers_size(s->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(s->http, ((ev_ssize_t)options->max_body_kb << 10) + BODY_MARGIN_BYTES);
    if (!listen_on(s) || !(s->mail = mailbox_new(s->base))) {
        server_close(s);
        return NULL;
    }
    return s;
}

void server_close(server *s) {
    if (s) {
        evhttp_free(s->http);
        mailbox_free(s->mail);
        event_base_free(s->base);
        metrics_free(&s->metrics);
        free(s);
    }
}

static void announce(server *s) {
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char host[NI_MAXHOST] = "";
    char port[NI_MAXSERV] = "";
    getsockname(evhttp_bound_socket_get_fd(s->listener), (struct sockaddr *)&address, &size);
    getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    bool is_v6 = strchr(host, ':');
    log_line("listening on http://%s%s%s:%s", is_v6 ? "[" : "", host, is_v6 ? "]" : "", port);
    s->is_loopback = access_is_loopback(host);
    if (!s->is_loopback && !s->options.api_key) {
        log_line("there is no API key, so anyone who reaches this port can use the model");
    }
}

static void on_signal(evutil_socket_t number, short what, void *user) {
    (void)number, (void)what;
    server *s = user;
    if (s->generations > 0) {
        log_line("stopping once %d running requests have ended; a second signal stops at once",
                 s->generations);
    }
    server_begin_stopping(s);
}

static void on_prepared(void *target, int32_t status, strview message) {
    server *s = target;
    s->is_ready = status == FATA_OK;
    if (s->is_ready) {
        const fata_model_info *info = fata_info(s->served.model);
        log_fallback(s->served.model, s->fallback);
        log_line("ready: %s on %s, with a context of %d tokens", s->served.name, info->device,
                 info->context);
    } else {
        server_fail(s, message);
    }
}

bool server_run(server *s, fata_model *model, const fata_tokenizer *tokenizer) {
    s->served = (served_model){.name = s->options.name,
                               .checks_name = s->options.checks_name,
                               .speculates = s->options.speculate};
    served_model_open(&s->served, model, tokenizer);
    s->fallback = fata_info(model)->fallback;
    signal(SIGPIPE, SIG_IGN);
    log_set_nonblocking();
    for (int i = 0; i < STOP_SIGNALS; i++) {
        s->signals[i] = must(evsignal_new(s->base, stop_signals[i], on_signal, s));
        event_add(s->signals[i], NULL);
    }
    s->workers = workers_start(model, s->mail, on_prepared, s);
    bool ok = s->workers != NULL;
    if (ok) {
        announce(s);
        ok = event_base_dispatch(s->base) == 0 || FAILURE("the event loop failed");
    }
    workers_stop(s->workers);
    for (int i = 0; i < STOP_SIGNALS; i++) {
        event_free(s->signals[i]);
    }
    served_model_close(&s->served);
    return ok && !s->has_failed;
}
