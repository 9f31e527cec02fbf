/* Requests to the hub about one model: redirects, retries, and what its answers mean. The token
 * goes only to the endpoint's own scheme, host and port. */
#ifndef FATA_HUB_REMOTE_H
#define FATA_HUB_REMOTE_H

#include "base/strbuf.h"
#include "hub/http.h"
#include "hub/settings.h"

/* Fill in the first three fields and zero the rest. */
typedef struct {
    arena *memory; /* Borrowed. Holds every string returned here. */
    const hub_settings *settings;
    const char *repo;
    http_client *http;
    bool reached; /* The hub has answered before. */
    /* Set once the hub has rejected the token but served the model without it. Holds the rejection,
     * for later messages. */
    const char *token_refusal;
} hub_remote;

typedef struct {
    const char *name;
    bool exists;
    bool lacks_revision; /* The revision does not exist, so `exists` says nothing about the file. */
    const char *commit;  /* May be NULL when the file does not exist. */
    const char *etag;    /* Safe as a file name. */
    bool etag_is_opaque; /* The etag is the storage server's own id, and not a checksum. */
    int64_t size;
} hub_file;

void hub_remote_close(hub_remote *r);

/* A missing file or revision is no failure, but a missing model is. */
fata_status hub_remote_describe(hub_remote *r, const char *revision, const char *name,
                                hub_file *out, fata_error *err);

/* Gets the hub's JSON about a revision, which names its commit and files. `*exists` is false if
 * there is no such revision. */
fata_status hub_remote_list(hub_remote *r, const char *revision, strbuf *out, bool *exists,
                            fata_error *err);

/* Where a download goes. `receive` keeps `*size` up to date, and must expect a 200 response to
 * start again from the first byte. */
typedef struct {
    http_receive_fn receive;
    void *user;
    const int64_t *size;
} hub_sink;

/* Sends the sink the rest of the file, resuming when a connection is cut. */
fata_status hub_remote_read(hub_remote *r, const hub_file *file, const hub_sink *sink,
                            fata_error *err);

#endif
