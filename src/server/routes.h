/* Decides whether a request may be served, and by what. */
#ifndef FATA_SERVER_ROUTES_H
#define FATA_SERVER_ROUTES_H

#include <event2/http.h>

/* libevent's callback. `user` is the server. */
void routes_dispatch(struct evhttp_request *request, void *user);

#endif
