/* Compiles a tool's schema for a model that does not write its arguments as one JSON object.
 *
 * What is plain gets the model's own spelling: the list of arguments, and strings, bare or in the
 * family's quotes. Any other value is JSON, which the reader takes in every form. So a string with
 * a pattern, a format or a length comes in JSON's quotes. */
#ifndef FATA_CONSTRAINTS_ARGUMENTS_H
#define FATA_CONSTRAINTS_ARGUMENTS_H

#include "app/json_read.h"
#include "constraints/spelling.h"

/* What a request's tools share. Start from a zeroed one, and free `compiled` at the end. */
typedef struct {
    json *compiled; /* The rule of each value's schema, under that schema's text. */
    size_t spent_bytes;
} shared_rules;

/* Matches what stands for $arguments. A schema with no object allows any arguments. A keyword that
 * cannot be enforced sets its error. */
rule arguments_compile(const speller *s, const fata_reply_form *form, fields *schema,
                       shared_rules *shared);

#endif
