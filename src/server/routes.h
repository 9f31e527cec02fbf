/* The table of endpoints. Checks each request's access and size, and passes it to its handler. */
#ifndef FATA_SERVER_ROUTES_H
#define FATA_SERVER_ROUTES_H

#include <event2/http.h>

/* libevent's callback. `user` is the server. */
void routes_dispatch(struct evhttp_request *request, void *user);

#endif
