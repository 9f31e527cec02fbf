/* A model's chat template, rendered as transformers' apply_chat_template does. */
#ifndef FATA_TEXT_CHAT_H
#define FATA_TEXT_CHAT_H

#include "base/json.h"

typedef struct chat_template chat_template;

/* Reads chat_template.jinja, else tokenizer_config.json, from a model's folder. `*out` is NULL,
 * with FATA_OK, when the model has no template. */
fata_status chat_template_open(const char *folder, chat_template **out, fata_error *err);
void chat_template_close(chat_template *t);

/* `variables` is an object: `messages`, and any of `add_generation_prompt`, `tools` and the
 * template's own keywords. The special tokens (`bos_token`, ...) are added. Thread-safe. */
fata_status chat_template_render(const chat_template *t, const json *variables, strbuf *out,
                                 fata_error *err);

#endif
