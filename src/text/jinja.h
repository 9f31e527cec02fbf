/* The part of Jinja that chat templates use, set up as transformers does: trim_blocks,
 * lstrip_blocks, loop controls, immutable values, no autoescaping. Messages start with the line and
 * column. Templates are untrusted, so time, memory, depth and output are all capped. */
#ifndef FATA_TEXT_JINJA_H
#define FATA_TEXT_JINJA_H

#include "base/json.h"

enum { JINJA_SOURCE_LIMIT_BYTES = 1 << 20 };

typedef struct jinja_template jinja_template;

/* Keeps no pointer into `source`. */
fata_status jinja_template_new(const char *source, size_t length, jinja_template **out,
                               fata_error *err);
void jinja_template_free(jinja_template *t);

/* Appends to `out`, which a failure leaves as it was. The members of the object `variables` hide
 * those of the object `defaults`. Thread-safe. */
fata_status jinja_render(const jinja_template *t, const json *defaults, const json *variables,
                         strbuf *out, fata_error *err);

#endif
