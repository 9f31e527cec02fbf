/* Filters, tests, methods and global functions: rows in tables, called through one binder. */
#ifndef FATA_JINJA_BUILTINS_BUILTIN_H
#define FATA_JINJA_BUILTINS_BUILTIN_H

#include "jinja/value.h"

enum { JINJA_PARAMETER_LIMIT = 4 };

/* A tuple and a dict. The tuple may be on the caller's stack: keep its items, never itself. */
typedef struct {
    jinja_value positional, keywords;
} jinja_arguments;

typedef struct jinja_builtin jinja_builtin;

typedef struct {
    jinja_run *run;
    const jinja_builtin *builtin;
    jinja_value self;                       /* What is filtered or tested, or owns the method. */
    jinja_value arg[JINJA_PARAMETER_LIMIT]; /* By parameter; JINJA_ABSENT when not passed. */
    jinja_arguments all;                    /* For variadic built-ins, which have no `arg`. */
} jinja_call;

struct jinja_builtin {
    const char *name; /* NULL ends a table. */
    jinja_value (*function)(const jinja_call *c);
    const char *parameters[JINJA_PARAMETER_LIMIT];
    int required; /* How many of the first parameters must be passed. */
    int variant;  /* Tells apart rows that share a function. */
    bool variadic;
};

extern const jinja_builtin jinja_scalar_filters[], jinja_sequence_filters[], jinja_tests[],
    jinja_globals[];

/* Each takes a string, and returns NULL if there is none of that name. */
const jinja_builtin *jinja_find_builtin(const jinja_builtin *table, jinja_value name);
const jinja_builtin *jinja_find_filter(jinja_value name);
const jinja_builtin *jinja_find_test(jinja_value name);
const jinja_builtin *jinja_find_global(jinja_value name);
const jinja_builtin *jinja_find_method(jinja_value self, jinja_value name);
/* A method that changes its owner, which Jinja's sandbox makes undefined. */
bool jinja_is_mutator(jinja_value self, jinja_value name);
/* Whether this is an attribute that Python has and we do not implement. Using one is an error,
 * since treating it as undefined would silently differ from Jinja. */
bool jinja_is_missing_attribute(jinja_value self, jinja_value name);

jinja_value jinja_invoke(jinja_run *run, const jinja_builtin *builtin, jinja_value self,
                         jinja_arguments arguments);
/* Fails with "the `what` 'name' is not supported". */
jinja_value jinja_refuse(jinja_run *run, const char *what, jinja_value name);
/* The function for built-ins that Jinja has and we do not implement. Calling it fails. */
jinja_value jinja_unimplemented(const jinja_call *c);

/* These fail the run on another type, and still return the type asked for. */
jinja_value jinja_need_string(const jinja_call *c, jinja_value v);
int64_t jinja_need_int(const jinja_call *c, jinja_value v, int64_t if_not_given);

#endif
