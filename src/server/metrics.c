#include "server/metrics.h"

#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "app/memory.h"

static const double bounds[HISTOGRAM_BOUNDS] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
                                                0.5,   1,      2.5,   5,    10,    30,   60};

double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void metrics_free(metrics *m) {
    free(m->responses);
}

void metrics_count_response(metrics *m, const char *route, int status) {
    for (int i = 0; i < m->response_kinds; i++) {
        if (m->responses[i].status == status && strcmp(m->responses[i].route, route) == 0) {
            m->responses[i].count++;
            return;
        }
    }
    m->responses =
        grow(m->responses, m->response_kinds, &m->response_capacity, sizeof *m->responses);
    m->responses[m->response_kinds++] = (response_count){route, status, 1};
}

void histogram_add(histogram *h, double seconds) {
    int bucket = 0;
    while (bucket < HISTOGRAM_BOUNDS && seconds > bounds[bucket]) {
        bucket++;
    }
    h->counts[bucket]++;
    h->sum_seconds += seconds;
}

static void put_head(FILE *out, const char *name, const char *type, const char *help) {
    fprintf(out, "# HELP fata_%s %s\n# TYPE fata_%s %s\n", name, help, name, type);
}

static void put_histogram(FILE *out, const char *name, const char *help, const histogram *h) {
    put_head(out, name, "histogram", help);
    int64_t count = 0;
    for (int i = 0; i < HISTOGRAM_BOUNDS; i++) {
        count += h->counts[i];
        fprintf(out, "fata_%s_bucket{le=\"%g\"} %" PRId64 "\n", name, bounds[i], count);
    }
    count += h->counts[HISTOGRAM_BOUNDS];
    fprintf(out, "fata_%s_bucket{le=\"+Inf\"} %" PRId64 "\n", name, count);
    fprintf(out, "fata_%s_sum %.6f\nfata_%s_count %" PRId64 "\n", name, h->sum_seconds, name,
            count);
}

void metrics_put(FILE *out, const metrics *m, const fata_model_usage *usage, int held_requests,
                 int held_replies) {
    put_head(out, "requests_total", "counter", "HTTP requests that have ended.");
    for (int i = 0; i < m->response_kinds; i++) {
        const response_count *r = &m->responses[i];
        fprintf(out, "fata_requests_total{route=\"%s\",status=\"%d\"} %" PRId64 "\n", r->route,
                r->status, r->count);
    }
    const struct {
        const char *name, *type, *help;
        int64_t value;
    } figures[] = {
        {"prompt_tokens_total", "counter", "Tokens of prompts.", m->prompt_tokens},
        {"cached_tokens_total", "counter", "Prompt tokens from the prefix cache.",
         m->cached_tokens},
        {"generated_tokens_total", "counter", "Tokens of replies.", m->reply_tokens},
        {"requests_held", "gauge", "Requests for text that have not ended.", held_requests},
        {"replies_held", "gauge", "Replies that count towards --max-requests.", held_replies},
        {"replies_running", "gauge", "Replies in the running batch.", usage->running},
        {"replies_waiting", "gauge", "Replies that wait to join the batch.", usage->waiting},
        {"kv_pages", "gauge", "Pages of the KV cache.", usage->pages},
        {"kv_pages_held", "gauge", "KV pages that replies hold.", usage->held_pages},
    };
    for (size_t i = 0; i < sizeof figures / sizeof *figures; i++) {
        put_head(out, figures[i].name, figures[i].type, figures[i].help);
        fprintf(out, "fata_%s %" PRId64 "\n", figures[i].name, figures[i].value);
    }
    put_histogram(out, "first_token_seconds", "Time to first token (TTFT).", &m->first_token);
    put_histogram(out, "between_tokens_seconds", "Inter-token latency (ITL).", &m->between_tokens);
}
