/* Reads the `response_template` of tokenizer_config.json, in which transformers describes a model's
 * replies. */
#ifndef FATA_REPLY_RESPONSE_TEMPLATE_H
#define FATA_REPLY_RESPONSE_TEMPLATE_H

#include "reply/layout.h"

/* Returns NULL if the model's folder has none. The caller frees it with json_free. */
json *response_template_load(const char *folder);

/* Fills a zeroed layout, which needs layout_free even after a failure, and as much of a zeroed
 * spelling as follows from the patterns. The layout owns the spelling's strings. */
fata_status response_template_read(const json *spec, const tokenizer *tokens, layout *out,
                                   fata_reply_form *spelling, fata_error *err);

#endif
