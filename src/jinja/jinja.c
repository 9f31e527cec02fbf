#include "jinja/jinja.h"

#include <stdlib.h>

#include "jinja/eval.h"

struct jinja_template {
    arena arena;
    const jinja_node *statements;
    jinja_value shadowed, literals;
};

/* A chain such as a + b + c is deep on its left, so that side is walked in a loop. */
static void gather_literals(jinja_run *run, const jinja_node *first, jinja_buffer *out) {
    if (!first || !jinja_enter(run)) {
        return;
    }
    for (; first; first = first->next) {
        for (const jinja_node *n = first; n; n = n->left) {
            if (n->kind == JINJA_NODE_LITERAL && n->value.kind == JINJA_STRING) {
                jinja_append(run, out, n->value.bytes, n->value.length);
                jinja_append_new(run, out, "", 1);
            }
            gather_literals(run, n->right, out);
            gather_literals(run, n->condition, out);
            gather_literals(run, n->list, out);
            gather_literals(run, n->body, out);
        }
    }
    jinja_leave(run);
}

typedef struct {
    jinja_run *run;
    jinja_buffer mentioned; /* Pairs, with the names as keys. */
    jinja_buffer shadowed;
} shadow_finder;

static void mention(shadow_finder *f, jinja_value name, bool assigns) {
    size_t before = f->mentioned.length;
    jinja_store(f->run, &f->mentioned, name, jinja_none());
    if (assigns && f->mentioned.length > before) {
        jinja_push(f->run, &f->shadowed, name);
    }
}

/* Visits a list of nodes, but no scope inside them. `assigns` is for the target of a `set`. */
static void visit(shadow_finder *f, const jinja_node *n, bool conditional, bool assigns) {
    if (!n || !jinja_enter(f->run)) {
        return;
    }
    for (; n; n = n->next) {
        f->run->at = n->at;
        switch (n->kind) {
        case JINJA_NODE_NAME:
        case JINJA_NODE_MACRO:
            mention(f, n->value, !conditional && (assigns || n->kind == JINJA_NODE_MACRO));
            break;
        case JINJA_NODE_SET:
            visit(f, n->right, conditional, false);
            visit(f, n->left, conditional, true);
            break;
        case JINJA_NODE_CAPTURE:
            visit(f, n->left, conditional, true);
            break;
        case JINJA_NODE_FOR:
            visit(f, n->right, conditional, false);
            break;
        case JINJA_NODE_SCOPE:
            for (const jinja_node *set = n->list; set; set = set->next) {
                visit(f, set->right, conditional, false);
            }
            break;
        default:
            visit(f, n->condition, conditional, false);
            visit(f, n->left, conditional, false);
            visit(f, n->right, conditional, false);
            visit(f, n->list, conditional, assigns);
            visit(f, n->body, true, false);
        }
    }
    jinja_leave(f->run);
}

/* Lists the names that start out undefined, whatever the caller passes. Jinja makes a name local to
 * the top level if its first mention there is an unconditional assignment. Loops and macros that
 * run before the assignment then find it undefined, even if the caller passed such a variable. */
static jinja_value find_shadowed_names(jinja_run *run, const jinja_node *statements) {
    shadow_finder f = {.run = run};
    visit(&f, statements, false, false);
    return jinja_collect(JINJA_LIST, f.shadowed);
}

fata_status jinja_template_new(const char *source, size_t length, jinja_template **out,
                               fata_error *err) {
    *out = NULL;
    if (length > JINJA_SOURCE_LIMIT_BYTES) {
        return FAIL(err, FATA_INVALID, "a template of %zu bytes; the limit is %d", length,
                    JINJA_SOURCE_LIMIT_BYTES);
    }
    jinja_run run = {.err = err};
    const jinja_node *statements = jinja_parse(&run, jinja_string(source, length));
    jinja_value shadowed = find_shadowed_names(&run, statements);
    jinja_buffer literals = {0};
    gather_literals(&run, statements, &literals);
    if (!jinja_ok(&run)) {
        jinja_run_free(&run);
        return run.status;
    }
    *out = xcalloc(1, sizeof **out);
    **out = (jinja_template){run.arena, statements, shadowed, jinja_text(literals)};
    return FATA_OK;
}

void jinja_template_free(jinja_template *t) {
    if (t) {
        arena_free(&t->arena);
        free(t);
    }
}

void jinja_template_literals(const jinja_template *t, strbuf *out) {
    strbuf_append(out, t->literals.bytes, t->literals.length);
}

/* Borrows the strings. */
static jinja_value from_json(jinja_run *run, jinja_path path, jinja_origin_fn origin_of) {
    const json *source = path.value;
    jinja_buffer items = {0};
    size_t length = 0;
    const char *bytes = json_string(source, &length);
    switch (json_kind_of(source)) {
    case JSON_BOOL:
        return jinja_bool(json_flag(source, false));
    case JSON_INT:
        if (json_real(source, 0) > 0x1p63) {
            return jinja_overflow(run);
        }
        return jinja_int(json_int(source, 0));
    case JSON_REAL:
        return jinja_real(json_real(source, 0));
    case JSON_STRING:
        jinja_declare_origin(run, bytes, length, origin_of ? origin_of(&path) : ORIGIN_CALLER);
        return jinja_string(bytes, length);
    case JSON_ARRAY:
        for (size_t i = 0; i < json_count(source) && jinja_ok(run); i++) {
            jinja_path item = {.parent = &path, .value = json_at(source, i)};
            jinja_push(run, &items, from_json(run, item, origin_of));
        }
        return jinja_collect(JINJA_LIST, items);
    case JSON_OBJECT:
        for (json_member m = {0}; json_next(source, &m) && jinja_ok(run);) {
            jinja_declare_origin(run, m.key, strlen(m.key), ORIGIN_CALLER);
            jinja_push(run, &items, jinja_word(m.key));
            jinja_push(run, &items, from_json(run, (jinja_path){&path, m.key, m.value}, origin_of));
        }
        return jinja_collect(JINJA_DICT, items);
    default:
        return jinja_none();
    }
}

static text_origin template_origin(const jinja_path *path) {
    (void)path;
    return ORIGIN_TEMPLATE;
}

static void define_members(jinja_run *run, jinja_scope *scope, const json *object,
                           jinja_origin_fn origin_of) {
    jinja_path root = {.value = object};
    for (json_member m = {0}; json_next(object, &m) && jinja_ok(run);) {
        jinja_value value = from_json(run, (jinja_path){&root, m.key, m.value}, origin_of);
        jinja_store(run, &scope->variables, jinja_word(m.key), value);
    }
}

fata_status jinja_render(const jinja_template *t, const json *defaults, const json *variables,
                         jinja_origin_fn origin_of, rendered_chat *out, fata_error *err) {
    jinja_run run = {.err = err};
    jinja_scope scope = {0};
    jinja_buffer text = {0};
    define_members(&run, &scope, defaults, template_origin);
    define_members(&run, &scope, variables, origin_of);
    for (size_t i = 0; i < t->shadowed.length; i++) {
        jinja_value name = t->shadowed.items[i];
        jinja_store(&run, &scope.variables, name, jinja_missing(name));
    }
    jinja_execute(&run, &scope, t->statements, &text);
    const char *origins = text.origins ? (char *)text.origins : jinja_alloc(&run, text.length);
    if (jinja_ok(&run)) {
        strbuf_append(&out->text, text.bytes, text.length);
        strbuf_append(&out->origins, origins, text.length);
    }
    jinja_run_free(&run);
    return run.status;
}
