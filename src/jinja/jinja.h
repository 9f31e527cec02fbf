/* The part of Jinja that chat templates use, set up as transformers does: trim_blocks,
 * lstrip_blocks, loop controls, immutable values, no autoescaping. Messages start with the line and
 * column. Templates are untrusted, so time, memory, depth and output are all capped. */
#ifndef FATA_JINJA_JINJA_H
#define FATA_JINJA_JINJA_H

#include "base/json.h"
#include "jinja/origin.h"

enum { JINJA_SOURCE_LIMIT_BYTES = 1 << 20 };

typedef struct jinja_template jinja_template;

/* Keeps no pointer into `source`. */
fata_status jinja_template_new(const char *source, size_t length, jinja_template **out,
                               fata_error *err);
void jinja_template_free(jinja_template *t);

/* Appends the template's text and its string constants, each followed by a NUL. */
void jinja_template_literals(const jinja_template *t, strbuf *out);

/* A value within the variables, linked to the values that contain it. The root has no parent. */
typedef struct jinja_path {
    const struct jinja_path *parent;
    const char *key; /* NULL for an item of a list. */
    const json *value;
} jinja_path;

/* Gives the origin of a string among the variables; see origin.h. */
typedef text_origin (*jinja_origin_fn)(const jinja_path *path);

/* Renders the template and appends to `out`, which a failure leaves unchanged. Members of the
 * object `variables` override those of `defaults`. Strings in `defaults` get ORIGIN_TEMPLATE, and
 * keys in `variables` ORIGIN_CALLER. `origin_of` decides for the other strings in `variables`; if
 * it is NULL, they get ORIGIN_CALLER too. Thread-safe. */
fata_status jinja_render(const jinja_template *t, const json *defaults, const json *variables,
                         jinja_origin_fn origin_of, rendered_chat *out, fata_error *err);

#endif
