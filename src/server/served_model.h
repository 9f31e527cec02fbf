/* The model that is served, and what the server has found out about its tokenizer and chat
 * template. It does not change once the server runs, so any thread may read it. */
#ifndef FATA_SERVER_SERVED_MODEL_H
#define FATA_SERVER_SERVED_MODEL_H

#include "app/api_error.h"
#include "app/tokens.h"
#include "chat/traits.h"
#include "server/responses/store.h"

typedef struct {
    fata_model *model;
    const fata_tokenizer *tokenizer;
    const char *name;
    bool checks_name; /* If false, a request may name any model. */
    bool speculates;
    int64_t created; /* In Unix seconds. */
    template_traits traits;
    response_store *store; /* The one part that changes. It has a lock. */
    bool thinks;           /* It is a reasoning model: <think>, or its like, is one token. */
} served_model;

/* Fills in all fields but `name`, `checks_name` and `speculates`. Borrows both arguments. */
void served_model_open(served_model *s, fata_model *model, const fata_tokenizer *tokenizer);
void served_model_close(served_model *s);

/* Ollama's clients add ":latest" to a name that has no tag. */
bool served_model_has_name(const served_model *s, const char *name);
/* Sets a 404 if a request's `name`, which may be NULL, is another model's. Returns whether there is
 * still no error. */
bool served_model_check_name(const served_model *s, const char *name, api_error *error);

#endif
