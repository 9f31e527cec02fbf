#include "text/jinja.h"

#include <stdlib.h>

#include "text/jinja_eval.h"

struct jinja_template {
    arena arena;
    const jinja_node *statements;
    jinja_value shadowed;
};

fata_status jinja_template_new(const char *source, size_t length, jinja_template **out,
                               fata_error *err) {
    *out = NULL;
    if (length > JINJA_SOURCE_LIMIT_BYTES) {
        return FAIL(err, FATA_INVALID, "a template of %zu bytes; the limit is %d", length,
                    JINJA_SOURCE_LIMIT_BYTES);
    }
    jinja_run run = {.err = err};
    const jinja_node *statements = jinja_parse(&run, jinja_string(source, length));
    jinja_value shadowed = jinja_shadowed_names(&run, statements);
    if (!jinja_ok(&run)) {
        arena_free(&run.arena);
        return run.status;
    }
    *out = xcalloc(1, sizeof **out);
    **out = (jinja_template){run.arena, statements, shadowed};
    return FATA_OK;
}

void jinja_template_free(jinja_template *t) {
    if (t) {
        arena_free(&t->arena);
        free(t);
    }
}

static void define_members(jinja_run *run, jinja_scope *scope, const json *object) {
    for (json_member m = {0}; json_next(object, &m) && jinja_ok(run);) {
        jinja_store(run, &scope->variables, jinja_word(m.key), jinja_from_json(run, m.value));
    }
}

fata_status jinja_render(const jinja_template *t, const json *defaults, const json *variables,
                         strbuf *out, fata_error *err) {
    jinja_run run = {.err = err};
    jinja_scope scope = {0};
    jinja_buffer text = {0};
    define_members(&run, &scope, defaults);
    define_members(&run, &scope, variables);
    for (size_t i = 0; i < t->shadowed.length; i++) {
        jinja_value name = t->shadowed.items[i];
        jinja_store(&run, &scope.variables, name, jinja_missing(name));
    }
    jinja_execute(&run, &scope, t->statements, &text);
    if (jinja_ok(&run)) {
        strbuf_append(out, text.bytes, text.length);
    }
    arena_free(&run.arena);
    return run.status;
}
