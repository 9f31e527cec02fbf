/* Jinja makes a name local to the top level if its first mention there is an unconditional
 * assignment. Loops and macros that run before the assignment then find it undefined, even when
 * the caller passed a variable of that name. */
#include "jinja/syntax.h"

typedef struct {
    jinja_run *run;
    jinja_buffer mentioned; /* Pairs, with the names as keys. */
    jinja_buffer shadowed;
} finder;

static void mention(finder *f, jinja_value name, bool assigns) {
    size_t before = f->mentioned.length;
    jinja_store(f->run, &f->mentioned, name, jinja_none());
    if (assigns && f->mentioned.length > before) {
        jinja_push(f->run, &f->shadowed, name);
    }
}

/* Visits a list of nodes, but no scope inside them. `assigns` is for the target of a `set`. */
static void visit(finder *f, const jinja_node *n, bool conditional, bool assigns) {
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

jinja_value jinja_shadowed_names(jinja_run *run, const jinja_node *statements) {
    finder f = {.run = run};
    visit(&f, statements, false, false);
    return jinja_collect(JINJA_LIST, f.shadowed);
}
