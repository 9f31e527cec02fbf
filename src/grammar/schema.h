/* Compiles a JSON Schema to a grammar. Every text of the grammar fits the schema, but not the other
 * way round: the order of keys, the white space and the length of numbers are restricted. */
#ifndef FATA_GRAMMAR_SCHEMA_H
#define FATA_GRAMMAR_SCHEMA_H

#include "app/json_read.h"
#include "grammar/grammar.h"

/* A keyword that could not be enforced sets `schema`'s error. With `needs_object`, as for a tool's
 * parameters, a schema that names no type means an object. */
rule schema_rules(grammar *g, fields *schema, bool needs_object);

#endif
