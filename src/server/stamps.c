#include "server/stamps.h"

#include <event2/util.h>
#include <time.h>

void random_id(char id[ID_BYTES]) {
    unsigned char bytes[ID_BYTES / 2];
    evutil_secure_rng_get_bytes(bytes, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) {
        snprintf(id + 2 * i, 3, "%02x", bytes[i]);
    }
}

double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void put_date(FILE *out, int64_t unix_seconds) {
    struct tm parts;
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&(time_t){unix_seconds}, &parts));
    fputs(date, out);
}
