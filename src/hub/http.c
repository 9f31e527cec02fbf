#include "hub/http.h"

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/shared_library.h"
#include "base/util.h"

enum { HEADER_LIMIT = 256, BUFFER_BYTES = 256 << 10, SKIP_LIMIT_BYTES = 1 << 20 };

#define CURL_FUNCTIONS(X) \
    X(global_init)        \
    X(easy_init)          \
    X(easy_reset)         \
    X(easy_setopt)        \
    X(easy_perform)       \
    X(easy_getinfo)       \
    X(easy_strerror)      \
    X(easy_cleanup)       \
    X(slist_append)       \
    X(slist_free_all)

typedef struct {
#define DECLARE(name) __typeof__(curl_##name) *(name);
    CURL_FUNCTIONS(DECLARE)
    bool loaded;
} curl_table;

static curl_table curl;

struct http_client {
    CURL *handle;
    arena memory; /* The latest response's strings. */
    char cause[CURL_ERROR_SIZE];
};

typedef struct {
    http_client *client;
    const http_request *request;
    http_response *response;
    fata_status status; /* Why a callback stopped the transfer. */
    fata_error *err;
} transfer;

static void load_curl(void) {
#define SYMBOL(name) {"curl_" #name, offsetof(curl_table, name)},
    static const library_symbol symbols[] = {CURL_FUNCTIONS(SYMBOL)};
    static const char *const names[] = {"libcurl.so.4", "libcurl-gnutls.so.4"};
    void *library = NULL;
    for (int i = 0; i < COUNT_OF(names) && !library; i++) {
        library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
    }
    curl.loaded = library && !library_bind(library, symbols, COUNT_OF(symbols), &curl) &&
                  curl.global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
}

fata_status http_open(http_client **out, fata_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_curl);
    *out = NULL;
    if (!curl.loaded) {
        return FAIL(err, FATA_IO,
                    "downloads need libcurl.so.4, which could not be loaded; on Debian or Ubuntu, "
                    "run `sudo apt-get install libcurl4`");
    }
    CURL *handle = curl.easy_init();
    if (!handle) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for a libcurl handle");
    }
    *out = xcalloc(1, sizeof **out);
    (*out)->handle = handle;
    return FATA_OK;
}

void http_close(http_client *client) {
    if (client) {
        curl.easy_cleanup(client->handle);
        arena_free(&client->memory);
        free(client);
    }
}

static size_t on_header(const char *bytes, size_t unit, size_t count, void *user) {
    transfer *t = user;
    http_response *response = t->response;
    size_t size = unit * count;
    char *line = arena_strndup(&t->client->memory, bytes, size);
    for (size_t end = size; end && (unsigned char)line[end - 1] <= ' '; end--) {
        line[end - 1] = '\0';
    }
    char *colon = strchr(line, ':');
    if (strncmp(line, "HTTP/", 5) == 0) {
        /* A proxy's answer, or a 1xx, may have come before this one. */
        response->code = (int)strtol(line + strcspn(line, " "), NULL, 10);
        response->headers.count = 0;
    } else if (colon) {
        if (response->headers.count == HEADER_LIMIT) {
            t->status = FAIL(t->err, FATA_IO, "the reply has more than %d headers", HEADER_LIMIT);
            return 0;
        }
        *colon = '\0';
        http_header header = {line, colon + 1 + strspn(colon + 1, " \t")};
        LIST_PUSH(&t->client->memory, response->headers, header);
    }
    return size;
}

static size_t on_body(const char *bytes, size_t unit, size_t count, void *user) {
    transfer *t = user;
    if (t->response->code / 100 != 2 || !t->request->receive) {
        if (t->response->body_bytes > SKIP_LIMIT_BYTES) {
            t->status = FAIL(t->err, FATA_IO, "HTTP %d, with an endless page", t->response->code);
        }
    } else {
        t->status = t->request->receive(t->request->user, t->response, bytes, unit * count, t->err);
    }
    t->response->body_bytes += (int64_t)(unit * count);
    return t->status == FATA_OK ? unit * count : 0;
}

static int on_tick(void *user, curl_off_t to_receive, curl_off_t received, curl_off_t to_send,
                   curl_off_t sent) {
    (void)to_receive, (void)received, (void)to_send, (void)sent;
    transfer *t = user;
    if (t->status == FATA_OK && t->request->receive) {
        t->status = t->request->receive(t->request->user, t->response, NULL, 0, t->err);
    }
    return t->status != FATA_OK;
}

/* libcurl reads the proxy variables itself, but leaves these to its callers. */
static void set_certificates(CURL *handle) {
    static const struct {
        const char *variable;
        CURLoption option;
    } rising_priority[] = {
        {"SSL_CERT_DIR", CURLOPT_CAPATH},
        {"CURL_CA_BUNDLE", CURLOPT_CAINFO},
        {"REQUESTS_CA_BUNDLE", CURLOPT_CAINFO},
        {"SSL_CERT_FILE", CURLOPT_CAINFO},
    };
    for (int i = 0; i < COUNT_OF(rising_priority); i++) {
        const char *path = getenv(rising_priority[i].variable);
        if (path && *path) {
            curl.easy_setopt(handle, rising_priority[i].option, path);
        }
    }
}

static void set_options(transfer *t, struct curl_slist *headers) {
    CURL *handle = t->client->handle;
    const http_request *request = t->request;
    curl.easy_setopt(handle, CURLOPT_URL, request->url);
    curl.easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
    curl.easy_setopt(handle, CURLOPT_USERAGENT, "fata/" FATA_VERSION);
    curl.easy_setopt(handle, CURLOPT_ERRORBUFFER, t->client->cause);
    curl.easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl.easy_setopt(handle, CURLOPT_BUFFERSIZE, (long)BUFFER_BYTES);
    curl.easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, (long)request->timeout_s);
    curl.easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl.easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, (long)request->timeout_s);
    if (!request->receive) {
        curl.easy_setopt(handle, CURLOPT_NOBODY, 1L);
        curl.easy_setopt(handle, CURLOPT_TIMEOUT, (long)request->timeout_s);
    }
    curl.easy_setopt(handle, CURLOPT_HEADERFUNCTION, on_header);
    curl.easy_setopt(handle, CURLOPT_HEADERDATA, t);
    curl.easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
    curl.easy_setopt(handle, CURLOPT_WRITEDATA, t);
    curl.easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl.easy_setopt(handle, CURLOPT_XFERINFODATA, t);
    curl.easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    set_certificates(handle);
}

static struct curl_slist *make_headers(arena *a, const http_request *request) {
    /* With compression, lengths and ranges would not be those of the file. */
    struct curl_slist *headers = curl.slist_append(NULL, "Accept-Encoding: identity");
    if (headers && request->token) {
        curl.slist_append(headers, arena_printf(a, "Authorization: Bearer %s", request->token));
    }
    if (headers && request->offset_bytes > 0) {
        long long offset = request->offset_bytes;
        curl.slist_append(headers, arena_printf(a, "Range: bytes=%lld-", offset));
    }
    return headers;
}

static bool is_transient(CURLcode code) {
    static const CURLcode codes[] = {
        CURLE_COULDNT_RESOLVE_HOST, CURLE_COULDNT_CONNECT, CURLE_SSL_CONNECT_ERROR,
        CURLE_OPERATION_TIMEDOUT,   CURLE_PARTIAL_FILE,    CURLE_GOT_NOTHING,
        CURLE_SEND_ERROR,           CURLE_RECV_ERROR,      CURLE_HTTP2,
        CURLE_HTTP2_STREAM,
    };
    for (int i = 0; i < COUNT_OF(codes); i++) {
        if (codes[i] == code) {
            return true;
        }
    }
    return false;
}

fata_status http_send(http_client *client, const http_request *request, http_response *response,
                      fata_error *err) {
    *response = (http_response){0};
    if (strncmp(request->url, "https://", 8) != 0 && strncmp(request->url, "http://", 7) != 0) {
        return FAIL(err, FATA_IO, "the address is neither http:// nor https://");
    }
    arena_free(&client->memory);
    transfer t = {.client = client, .request = request, .response = response, .err = err};
    struct curl_slist *headers = make_headers(&client->memory, request);
    set_options(&t, headers);
    client->cause[0] = '\0';
    CURLcode code = curl.easy_perform(client->handle);
    char *url = NULL;
    if (code == CURLE_OK && response->code / 100 == 3) {
        curl.easy_getinfo(client->handle, CURLINFO_REDIRECT_URL, &url);
    }
    response->redirect_url = url ? arena_strndup(&client->memory, url, strlen(url)) : NULL;
    /* The handle must not keep pointers to this frame. */
    curl.easy_reset(client->handle);
    curl.slist_free_all(headers);
    TRY(t.status);
    if (code != CURLE_OK) {
        response->transient = is_transient(code);
        return FAIL(err, FATA_IO, "%s", *client->cause ? client->cause : curl.easy_strerror(code));
    }
    return FATA_OK;
}

const char *http_header_text(const http_response *response, const char *name) {
    for (int i = 0; i < response->headers.count; i++) {
        if (strcasecmp(response->headers.at[i].name, name) == 0) {
            return response->headers.at[i].value;
        }
    }
    return NULL;
}

int64_t http_header_count(const http_response *response, const char *name) {
    const char *text = http_header_text(response, name);
    size_t digits = text ? strspn(text, "0123456789") : 0;
    return digits > 0 && digits <= 18 && !text[digits] ? strtoll(text, NULL, 10) : -1;
}
