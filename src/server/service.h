/* The model that is served. It does not change once the server runs, so any thread may read it. */
#ifndef FATA_SERVER_SERVICE_H
#define FATA_SERVER_SERVICE_H

#include "app/problem.h"
#include "grammar/vocabulary.h"
#include "server/tools.h"

typedef struct {
    fata_model *model;
    const fata_tokenizer *tokenizer;
    const char *name;
    bool checks_name; /* Else it answers to any. */
    bool speculates;
    int64_t created; /* In Unix seconds. */
    vocabulary vocabulary;
    call_form form; /* Of its template. With CALLS_NONE the server states tools in Hermes's. */
    marker_tokens markers;
    bool thinks; /* It has a token that begins reasoning. */
} service;

/* `name` may be NULL. */
static inline bool service_check_name(const service *s, const char *name, problem *p) {
    if (name && s->checks_name && strcmp(name, s->name) != 0 && !p->status) {
        problem_set(p, STATUS_NOT_FOUND, "the model '%.200s' is not found; this server has '%s'",
                    name, s->name);
        p->code = "model_not_found";
    }
    return !p->status;
}

#endif
