#include "hub/remote.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"
#include "hub/cache.h"

enum {
    REDIRECT_LIMIT = 10,
    ATTEMPT_LIMIT = 5, /* Consecutive attempts that bring no new byte. */
    FIRST_PAUSE_MS = 200,
    PAUSE_LIMIT_S = 120, /* The hub may ask for 300, which would look like a hang. */
    PAUSE_SLICE_MS = 50,
    ETAG_LIMIT = 128,
    LISTING_LIMIT_BYTES = 16 << 20,
    REASON_LIMIT = 300
};

#define ALPHANUMERIC "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"

void hub_remote_close(hub_remote *r) {
    http_close(r->http);
    r->http = NULL;
}

static void write_escaped(strbuf *url, const char *text, const char *plain) {
    for (; *text; text++) {
        strbuf_printf(url, strchr(plain, *text) ? "%c" : "%%%02X", (unsigned char)*text);
    }
}

/* With no name, that of the revision's listing. */
static const char *file_url(hub_remote *r, const char *revision, const char *name) {
    strbuf url = {0};
    strbuf_printf(&url, name ? "%s/%s/resolve/" : "%s/api/models/%s/revision/",
                  r->settings->endpoint, r->repo);
    write_escaped(&url, revision, ALPHANUMERIC "-._");
    if (name) {
        strbuf_puts(&url, "/");
        write_escaped(&url, name, ALPHANUMERIC "-._/");
    }
    const char *kept = arena_strndup(r->memory, url.text, url.length);
    strbuf_free(&url);
    return kept;
}

static bool same_origin(const char *endpoint, const char *url) {
    const char *host = strstr(endpoint, "://");
    size_t length = host ? (size_t)(host + 3 - endpoint) + strcspn(host + 3, "/") : 0;
    return host && strncasecmp(endpoint, url, length) == 0 && url[length] == '/';
}

static const char *keep_header(hub_remote *r, const http_response *response, const char *name) {
    const char *text = http_header_text(response, name);
    return text ? arena_strndup(r->memory, text, strlen(text)) : NULL;
}

/* Collects the file's commit, etag and size along a chain of redirects, and returns whether all are
 * known. The first value of each wins: the hub sends them on its redirect to the storage server,
 * whose own ETag is not a checksum. */
static bool note_metadata(hub_remote *r, const http_response *response, hub_file *file) {
    bool final = response->code / 100 == 2;
    if (!file->commit) {
        file->commit = keep_header(r, response, "X-Repo-Commit");
    }
    if (!file->etag) {
        const char *linked = keep_header(r, response, "X-Linked-Etag");
        const char *xet_hash = http_header_text(response, "X-Xet-Hash");
        file->etag = linked || !final ? linked : keep_header(r, response, "ETag");
        file->etag_is_opaque = (!linked && !http_header_text(response, "X-Repo-Commit")) ||
                               (file->etag && xet_hash && strstr(file->etag, xet_hash));
    }
    if (file->size < 0) {
        file->size = http_header_count(response, "X-Linked-Size");
    }
    if (file->size < 0 && final) {
        file->size = http_header_count(response, "Content-Length");
    }
    return file->commit && file->etag && file->size >= 0;
}

/* With `metadata`, stops as soon as that is complete. */
static fata_status follow_redirects(hub_remote *r, http_request request, hub_file *metadata,
                                    http_response *response, fata_error *err) {
    const char *token = request.token;
    if (metadata) {
        *metadata = (hub_file){.name = metadata->name, .size = -1};
    }
    for (int hops = 0; hops <= REDIRECT_LIMIT; hops++) {
        request.token = same_origin(r->settings->endpoint, request.url) ? token : NULL;
        fata_status status = http_send(r->http, &request, response, err);
        r->reached |= response->code != 0;
        TRY(status);
        const char *next = response->redirect_url;
        if ((metadata && note_metadata(r, response, metadata)) || !next) {
            return FATA_OK;
        }
        if (strncmp(request.url, "https:", 6) == 0 && strncmp(next, "https:", 6) != 0) {
            return FAIL(err, FATA_IO, "refused a redirect from https to an unencrypted address");
        }
        request.url = arena_strndup(r->memory, next, strlen(next));
    }
    return FAIL(err, FATA_IO, "more than %d redirects", REDIRECT_LIMIT);
}

/* How many seconds the server asks us to wait, or -1. The hub sends no Retry-After, but a RateLimit
 * header such as `"resolvers";r=0;t=55`, with the requests that remain and the seconds until the
 * limit resets. */
static int64_t asked_pause_s(const http_response *response) {
    const char *limit = http_header_text(response, "RateLimit");
    const char *spent = limit && response->code == 429 ? strstr(limit, "r=0;") : NULL;
    const char *reset = spent ? strstr(spent, "t=") : NULL;
    return reset ? MIN(strtoll(reset + 2, NULL, 10), INT32_MAX) + 1
                 : http_header_count(response, "Retry-After");
}

/* Waits before the next attempt, letting a download's sink cancel. */
static fata_status pause_after(int attempts, const http_request *request,
                               const http_response *response, fata_error *err) {
    int64_t asked_s = asked_pause_s(response);
    int64_t pause_ms = asked_s >= 0 ? 1000 * asked_s : FIRST_PAUSE_MS << attempts;
    for (; pause_ms > 0; pause_ms -= PAUSE_SLICE_MS) {
        if (request->receive) {
            TRY(request->receive(request->user, response, NULL, 0, err));
        }
        usleep(1000 * PAUSE_SLICE_MS);
    }
    return FATA_OK;
}

/* A connection error is retried only if the hub has answered before, so that being offline fails
 * quickly. */
static bool worth_retrying(const hub_remote *r, fata_status status, const http_response *response) {
    if (asked_pause_s(response) > PAUSE_LIMIT_S) {
        return false;
    }
    if (status != FATA_OK) {
        return response->transient && r->reached;
    }
    return response->code == 408 || response->code == 429 || response->code >= 500;
}

static bool has_error_code(const http_response *response, const char *code) {
    const char *text = http_header_text(response, "X-Error-Code");
    return text && strcmp(text, code) == 0;
}

/* Quotes the hub's error message, which is the only sign of an expired token or a disabled model.
 * It is cut at the first character that is not printable ASCII, to keep escapes from the
 * terminal. */
static const char *quote_reason(const hub_remote *r, const http_response *response) {
    const char *text = http_header_text(response, "X-Error-Message");
    int length = 0;
    while (text && length < REASON_LIMIT && text[length] >= ' ' && text[length] <= '~') {
        length++;
    }
    return length ? arena_printf(r->memory, ": \"%.*s\"", length, text) : "";
}

static const char *quote_answer(const hub_remote *r, const http_response *response) {
    return arena_printf(r->memory, "HTTP %d%s", response->code, quote_reason(r, response));
}

static fata_status refuse_token(const hub_remote *r, const char *answer, fata_error *err) {
    return FAIL(err, FATA_IO,
                "access denied (%s); check the name, and for a private or gated model renew the "
                "token (%s), which may have expired: run `hf auth login`",
                answer, r->settings->token_source);
}

/* The hub refuses an expired token even for a public model, so the request is repeated without. */
static fata_status ask(hub_remote *r, http_request request, hub_file *metadata,
                       http_response *response, fata_error *err) {
    const char *refusal = r->token_refusal;
    if (r->settings->token && !refusal) {
        request.token = r->settings->token;
        TRY(follow_redirects(r, request, metadata, response, err));
        if (response->code != 401) {
            return FATA_OK;
        }
        refusal = quote_answer(r, response);
        request.token = NULL;
    }
    TRY(follow_redirects(r, request, metadata, response, err));
    /* Without a valid token, a mirror answers 404 for every file of a private model. */
    bool is_hidden = response->code == 404 && !r->token_refusal && !(metadata && metadata->commit);
    if (refusal && (response->code == 401 || response->code == 403 || is_hidden)) {
        return refuse_token(r, refusal, err);
    }
    if (response->code < 400 || response->code == 404) {
        r->token_refusal = refusal;
    }
    return FATA_OK;
}

static const char *advise_on_token(const hub_remote *r) {
    const hub_settings *s = r->settings;
    if (s->token) {
        return arena_printf(r->memory, "check that the token (%s) has access to it",
                            s->token_source);
    }
    return s->lacks_profile ? "run `hf auth login`, since HF_PROFILE names no stored login"
                            : "set HF_TOKEN or run `hf auth login`";
}

static fata_status refuse(const hub_remote *r, const http_response *response, fata_error *err) {
    const char *answer = quote_answer(r, response);
    long long asked_s = asked_pause_s(response);
    switch (response->code) {
    case 401:
    case 403:
        return FAIL(err, FATA_IO, "access denied (%s); %s, %s", answer,
                    has_error_code(response, "GatedRepo")
                        ? "the model is gated: ask for access on its page, and once it is granted"
                        : "check the name, and for a private or gated model",
                    advise_on_token(r));
    case 404:
        return FAIL(err, FATA_IO, "not found (%s); check the name", answer);
    case 429:
        return FAIL(err, FATA_IO, "too many requests (HTTP 429); try again in %s%s",
                    asked_s > 0 ? arena_printf(r->memory, "%lld s", asked_s) : "some minutes",
                    r->settings->token ? "" : ", or set HF_TOKEN for a higher limit");
    default:
        return FAIL(err, FATA_IO, "the server answered %s", answer);
    }
}

/* The etag becomes a file name. Returns NULL unless it is safe as one. */
static const char *clean_etag(hub_remote *r, const char *etag) {
    etag += strncmp(etag, "W/", 2) == 0 ? 2 : 0;
    etag += *etag == '"';
    size_t length = strspn(etag, ALPHANUMERIC "-_");
    bool whole = !etag[length] || strcmp(etag + length, "\"") == 0;
    return whole && length && length <= ETAG_LIMIT ? arena_strndup(r->memory, etag, length) : NULL;
}

static fata_status check_metadata(hub_remote *r, const http_response *response, hub_file *file,
                                  fata_error *err) {
    if (file->commit && !hub_is_commit(file->commit)) {
        return FAIL(err, FATA_IO, "the reply's X-Repo-Commit is not a commit hash");
    }
    /* A 404 that follows an etag comes from the storage server. The hub does have the file, so that
     * is an error and not an absence. */
    if (response->code == 404 && !file->etag && !has_error_code(response, "RepoNotFound")) {
        file->lacks_revision = has_error_code(response, "RevisionNotFound");
        return FATA_OK;
    }
    if (response->code >= 400) {
        return refuse(r, response, err);
    }
    if (!file->commit || !file->etag || file->size < 0) {
        return FAIL(err, FATA_IO, "the reply has no %s header; is this a Hugging Face hub?",
                    !file->commit ? "X-Repo-Commit" : (!file->etag ? "ETag" : "Content-Length"));
    }
    file->etag = clean_etag(r, file->etag);
    if (!file->etag) {
        return FAIL(err, FATA_IO, "the reply's ETag is not usable as a file name");
    }
    file->exists = true;
    return FATA_OK;
}

/* Repeats a small request until it has an answer that another try would not change. */
static fata_status insist(hub_remote *r, http_request request, hub_file *metadata,
                          http_response *response, fata_error *err) {
    if (!r->http) {
        TRY(http_open(&r->http, err));
    }
    request.timeout_s = r->settings->metadata_timeout_s;
    for (int attempts = 0;; attempts++) {
        fata_status status = ask(r, request, metadata, response, err);
        if (attempts + 1 == ATTEMPT_LIMIT || !worth_retrying(r, status, response)) {
            return status;
        }
        TRY(pause_after(attempts, &request, response, err));
    }
}

static fata_status describe(hub_remote *r, const char *revision, const char *name, hub_file *out,
                            fata_error *err) {
    http_response response;
    out->name = name;
    TRY(insist(r, (http_request){.url = file_url(r, revision, name)}, out, &response, err));
    return check_metadata(r, &response, out, err);
}

static fata_status receive_listing(void *user, const http_response *response, const char *bytes,
                                   size_t size, fata_error *err) {
    strbuf *text = user;
    if (!size) {
        return FATA_OK;
    }
    if (response->body_bytes == 0) {
        strbuf_free(text);
    }
    strbuf_append(text, bytes, size);
    return text->length <= LISTING_LIMIT_BYTES
               ? FATA_OK
               : FAIL(err, FATA_IO, "it has over %d bytes", LISTING_LIMIT_BYTES);
}

static fata_status list(hub_remote *r, const char *revision, strbuf *out, bool *exists,
                        fata_error *err) {
    http_request request = {
        .url = file_url(r, revision, NULL), .receive = receive_listing, .user = out};
    http_response response;
    TRY(insist(r, request, NULL, &response, err));
    *exists = response.code != 404 || has_error_code(&response, "RepoNotFound");
    return *exists && response.code / 100 != 2 ? refuse(r, &response, err) : FATA_OK;
}

static fata_status read_rest(hub_remote *r, const hub_file *file, const hub_sink *sink,
                             fata_error *err) {
    /* Each attempt starts at the hub, since addresses in its storage expire. */
    http_request request = {.url = file_url(r, file->commit, file->name),
                            .timeout_s = r->settings->download_timeout_s,
                            .receive = sink->receive,
                            .user = sink->user};
    int64_t furthest = *sink->size;
    for (int attempts = 0; *sink->size < file->size; attempts++) {
        request.offset_bytes = *sink->size;
        http_response response;
        fata_status status = ask(r, request, NULL, &response, err);
        bool retry = worth_retrying(r, status, &response);
        if (status == FATA_OK && response.code / 100 != 2) {
            status = refuse(r, &response, err);
        } else if (*sink->size == file->size && (status == FATA_OK || retry)) {
            break;
        } else if (status == FATA_OK) {
            status = FAIL(err, FATA_IO, "received %lld of %lld bytes", (long long)*sink->size,
                          (long long)file->size);
            retry = true;
        }
        if (*sink->size > furthest) {
            furthest = *sink->size;
            attempts = 0;
        }
        if (!retry || attempts + 1 == ATTEMPT_LIMIT) {
            return status;
        }
        TRY(pause_after(attempts, &request, &response, err));
    }
    return FATA_OK;
}

static fata_status name_failure(const hub_remote *r, const char *name, fata_status status,
                                fata_error *err) {
    if (status == FATA_IO) {
        /* A password in the endpoint stays out of messages. */
        const char *after_password = strrchr(r->settings->endpoint, '@');
        error_prefix(err, "cannot get %s from %s", name,
                     after_password ? after_password + 1 : r->settings->endpoint);
    }
    return status;
}

fata_status hub_remote_describe(hub_remote *r, const char *revision, const char *name,
                                hub_file *out, fata_error *err) {
    return name_failure(r, name, describe(r, revision, name, out, err), err);
}

fata_status hub_remote_read(hub_remote *r, const hub_file *file, const hub_sink *sink,
                            fata_error *err) {
    return name_failure(r, file->name, read_rest(r, file, sink, err), err);
}

fata_status hub_remote_list(hub_remote *r, const char *revision, strbuf *out, bool *exists,
                            fata_error *err) {
    return name_failure(r, "the list of files", list(r, revision, out, exists, err), err);
}
