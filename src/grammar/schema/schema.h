/* Compiles JSON Schemas to rules. Every text of the rules fits the schema, but not the other way
 * round: docs/schemas.md lists what is left out. read.c turns the JSON into nodes, solve.c reduces
 * their combinations to plain cases, and objects.c, arrays.c and values.c write each case's rules.
 */
#ifndef FATA_GRAMMAR_SCHEMA_SCHEMA_H
#define FATA_GRAMMAR_SCHEMA_SCHEMA_H

#include "grammar/rules.h"

/* The schemas of one grammar share their patterns, and their limits on work. */
typedef struct schema_session schema_session;

schema_session *schema_session_new(rule_set *g);
void schema_session_free(schema_session *s);

/* Takes a FATA_RULE_SCHEMA or a FATA_RULE_ARGUMENTS. A keyword that would not be enforced is an
 * error. Whether any value fits shows only after rules_finish. */
fata_status schema_add(schema_session *s, const fata_rule *given, rule_id *out, fata_error *err);

static inline const char *schema_name(const fata_rule *given) {
    return given->name ? given->name : "schema";
}

#endif
