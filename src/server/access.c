#include "server/access.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <strings.h>

#include "server/auth.h"

bool access_is_loopback(const char *address) {
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, address, &v4) == 1) {
        return ntohl(v4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    }
    return inet_pton(AF_INET6, address, &v6) == 1 &&
           (IN6_IS_ADDR_LOOPBACK(&v6) ||
            (IN6_IS_ADDR_V4MAPPED(&v6) && v6.s6_addr[12] == IN_LOOPBACKNET));
}

/* Copies a host's name without its port, its IPv6 brackets or a final dot. */
static void bare_name(const char *host, char name[NI_MAXHOST]) {
    bool has_port = strchr(host, ':') == strrchr(host, ':');
    size_t length = *host == '[' ? strcspn(++host, "]") : strcspn(host, has_port ? ":" : "");
    length -= length > 0 && host[length - 1] == '.';
    snprintf(name, NI_MAXHOST, "%.*s", (int)length, host);
}

static bool is_named(const char *host, const char *name) {
    char other[NI_MAXHOST];
    bare_name(host, other);
    return strcasecmp(name, other) == 0;
}

/* These names always mean this machine, whatever DNS says. */
static bool is_local(const char *name) {
    const char *dot = strrchr(name, '.');
    return strcasecmp(dot ? dot + 1 : name, "localhost") == 0 || access_is_loopback(name) ||
           strcmp(name, "0.0.0.0") == 0;
}

/* In DNS rebinding, a web page makes its own name resolve to 127.0.0.1. The browser then lets it
 * read the responses, and sends no Origin with a GET. Only the Host header tells such a page from a
 * local client. */
bool access_check_host(const http_exchange *e, api_error *error) {
    const server_options *options = &e->server->options;
    const char *host = http_request_header(e, "Host");
    if (!host || (!e->server->is_loopback && options->allowed_host_count == 0)) {
        return true;
    }
    char name[NI_MAXHOST];
    bare_name(host, name);
    bool is_allowed = is_local(name) || is_named(options->host, name);
    for (size_t i = 0; i < options->allowed_host_count; i++) {
        const char *allowed = options->allowed_hosts[i];
        is_allowed |= strcmp(allowed, "*") == 0 || is_named(allowed, name);
    }
    if (!is_allowed) {
        api_error_set(error, STATUS_FORBIDDEN,
                      "this server does not answer to the Host '%.200s'; --allow-host allows it",
                      name);
    }
    return is_allowed;
}

/* Other origins are refused outright. Merely leaving out the CORS headers would hide the response,
 * but any page could still make the model generate. */
bool access_check_origin(http_exchange *e, api_error *error) {
    const server_options *options = &e->server->options;
    const char *origin = http_request_header(e, "Origin");
    if (options->origin_count > 0) {
        http_add_header(e, "Vary", "Origin");
    }
    for (size_t i = 0; origin && i < options->origin_count; i++) {
        if (strcmp(options->origins[i], "*") == 0 || strcmp(options->origins[i], origin) == 0) {
            http_add_header(e, "Access-Control-Allow-Origin", options->origins[i]);
            return true;
        }
    }
    if (origin) {
        api_error_set(error, STATUS_FORBIDDEN,
                      "pages of the origin '%.200s' may not use this server; --cors allows them",
                      origin);
    }
    return !origin;
}

static strview header_of(const http_exchange *e, const char *name) {
    const char *given = http_request_header(e, name);
    return strview_of(given ? given : "");
}

bool access_check_key(http_exchange *e, api_error *error) {
    const server_options *options = &e->server->options;
    strview given = header_of(e, "Authorization");
    strview key = header_of(e, KEY_HEADER);
    if (!options->api_key || auth_has_key(options, given) || auth_is_key(options, key)) {
        return true;
    }
    http_add_header(e, "WWW-Authenticate", "Bearer");
    api_error_set(error, STATUS_UNAUTHORIZED, "%s",
                  auth_is_bearer(given) || key.length > 0
                      ? "the API key is wrong"
                      : "an API key is needed, as the header 'Authorization: Bearer KEY'");
    error->code = "invalid_api_key";
    return false;
}

strview access_client(const http_exchange *e) {
    strview credentials = auth_credentials(header_of(e, "Authorization"));
    return credentials.length > 0 ? credentials : header_of(e, KEY_HEADER);
}
