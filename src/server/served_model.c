#include "server/served_model.h"

#include <time.h>

#include "app/log.h"
#include "constraints/reply.h"

void served_model_open(served_model *s, fata_model *model, const fata_tokenizer *tokenizer) {
    s->model = model;
    s->tokenizer = tokenizer;
    s->created = time(NULL);
    s->traits = traits_find(tokenizer);
    traits_find_efforts(&s->traits, tokenizer);
    s->store = store_new();
    const fata_reply_form *form = fata_reply_form_of(tokenizer);
    s->thinks = reply_model_reasons(tokenizer);
    if (form->warning) {
        log_line("%s", form->warning);
    }
}

void served_model_close(served_model *s) {
    store_free(s->store);
}

bool served_model_has_name(const served_model *s, const char *name) {
    size_t length = strlen(s->name);
    return strncmp(name, s->name, length) == 0 &&
           (!name[length] || strcmp(name + length, ":latest") == 0);
}

bool served_model_check_name(const served_model *s, const char *name, api_error *error) {
    if (name && s->checks_name && !served_model_has_name(s, name) && !error->status) {
        api_error_set(error, STATUS_NOT_FOUND,
                      "the model '%.200s' is not found; this server has '%s'", name, s->name);
        error->code = "model_not_found";
    }
    return !error->status;
}
