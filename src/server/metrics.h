/* Counters and latency histograms, in Prometheus's text format. Only the event loop's thread uses
 * them. */
#ifndef FATA_SERVER_METRICS_H
#define FATA_SERVER_METRICS_H

#include <stdio.h>

#include "fata.h"

enum { HISTOGRAM_BOUNDS = 15 };

typedef struct {
    int64_t counts[HISTOGRAM_BOUNDS + 1];
    double sum_seconds;
} histogram;

typedef struct {
    const char *route;
    int status;
    int64_t count;
} response_count;

/* A zeroed one has counted nothing. */
typedef struct {
    response_count *responses;
    int response_kinds, response_capacity;
    int64_t prompt_tokens, cached_tokens, reply_tokens;
    histogram first_token, between_tokens;
} metrics;

/* Reads a monotonic clock. */
double now_seconds(void);

void metrics_free(metrics *m);
/* `route` must be a constant and never a client's text, so that the number of series is bounded. */
void metrics_count_response(metrics *m, const char *route, int status);
void histogram_add(histogram *h, double seconds);
void metrics_put(FILE *out, const metrics *m, const fata_model_usage *usage, int held_requests,
                 int held_replies);

#endif
