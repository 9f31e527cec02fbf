/* Turns a JSON Schema into a grammar, each of whose texts the schema accepts. */
#ifndef FATA_GRAMMAR_SCHEMA_H
#define FATA_GRAMMAR_SCHEMA_H

#include "app/json_read.h"
#include "grammar/grammar.h"

/* A keyword that would not be enforced is reported as `schema`'s problem. With `needs_object`, a
 * schema that names no type means an object. */
rule schema_compile(grammar *g, fields *schema, bool needs_object);

#endif
