/* A model's chat template, rendered as transformers' apply_chat_template does. */
#ifndef FATA_TOKENIZER_CHAT_H
#define FATA_TOKENIZER_CHAT_H

#include "base/json.h"
#include "jinja/origin.h"
#include "tokenizer/tokenizer.h"

typedef struct chat_template chat_template;

/* Reads a GGUF file or a folder: its .jinja files, else tokenizer_config.json, else
 * chat_template.json. `*out` is NULL, with FATA_OK, when the model has no template. */
fata_status chat_template_open(const char *path, chat_template **out, fata_error *err);
/* A template for all chats, from its source. */
fata_status chat_template_new(const char *source, size_t length, chat_template **out,
                              fata_error *err);
void chat_template_close(chat_template *t);

/* The control tokens of `tokens` under this template; see jinja/origin.h. */
control_tokens chat_template_control_tokens(const chat_template *t, const tokenizer *tokens);

/* `variables` is an object: `messages`, and any of `add_generation_prompt`, `tools` and the
 * template's own keywords. The named ones of `tokens` (`bos_token`, ...) are added. Thread-safe. */
fata_status chat_template_render(const chat_template *t, const tokenizer *tokens,
                                 const json *variables, rendered_chat *out, fata_error *err);

#endif
