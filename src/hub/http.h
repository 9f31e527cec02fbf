/* Single HTTP requests through libcurl, which is loaded on first use. Redirects and retries are the
 * caller's. The usual proxy and certificate variables apply. */
#ifndef FATA_HUB_HTTP_H
#define FATA_HUB_HTTP_H

#include "base/arena.h"

/* Keeps connections open between requests. Not thread-safe. */
typedef struct http_client http_client;

typedef struct {
    const char *name, *value;
} http_header;

/* Its strings last until the client's next request. */
typedef struct {
    int code;
    const char *redirect_url; /* Absolute, or NULL. */
    LIST(http_header) headers;
    int64_t body_bytes; /* Received so far, not counting those being handed over. */
    bool transient;     /* After a failure: trying again may help. */
} http_response;

/* Takes the next bytes of a 2xx response. It is also called with none while the transfer waits.
 * Any status but FATA_OK ends the request with that status. */
typedef fata_status (*http_receive_fn)(void *user, const http_response *response, const char *bytes,
                                       size_t size, fata_error *err);

typedef struct {
    const char *url;         /* http or https. */
    const char *token;       /* Sent as a bearer token; may be NULL. */
    int64_t offset_bytes;    /* Above 0, asks for the bytes from here on. */
    int timeout_s;           /* The longest silence, and the whole time of a HEAD. */
    http_receive_fn receive; /* NULL makes the request a HEAD. */
    void *user;
} http_request;

fata_status http_open(http_client **out, fata_error *err);
void http_close(http_client *client);

/* Succeeds whenever a response came, whatever its code. The message does not name the URL. */
fata_status http_send(http_client *client, const http_request *request, http_response *response,
                      fata_error *err);

/* NULL when absent. */
const char *http_header_text(const http_response *response, const char *name);
/* -1 when absent or not a whole number. */
int64_t http_header_count(const http_response *response, const char *name);

#endif
