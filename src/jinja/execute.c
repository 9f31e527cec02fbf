/* Statements: assignment, branches, loops and macros. */
#include "jinja/eval.h"
#include "jinja/print.h"

typedef enum { FLOW_NEXT, FLOW_BREAK, FLOW_CONTINUE } flow;

struct jinja_loop {
    const jinja_node *node;
    jinja_scope filter_scope;
    jinja_value source; /* A list or a range. */
    size_t source_length, examined;
    jinja_buffer kept; /* The items that passed the loop's `if`, when it has one. */
    size_t index;
};

static flow run_block(jinja_run *run, jinja_scope *scope, const jinja_node *n, jinja_buffer *out);

/* On the arena, because a macro defined in a scope may outlive it. */
static jinja_scope *scope_new(jinja_run *run, jinja_scope *outer) {
    jinja_scope *scope = jinja_alloc(run, sizeof *scope);
    scope->outer = outer;
    return scope;
}

static void assign(jinja_run *run, jinja_scope *scope, const jinja_node *target,
                   jinja_value value) {
    run->at = target->at;
    if (target->kind == JINJA_NODE_NAME) {
        jinja_store(run, &scope->variables, target->value, value);
    } else if (target->kind == JINJA_NODE_ATTRIBUTE) {
        jinja_value holder = jinja_eval(run, scope, target->left);
        if (holder.kind == JINJA_NAMESPACE) {
            jinja_store(run, holder.members, target->value, value);
        } else {
            jinja_wrong_type(run, "setting an attribute", "a namespace", holder);
        }
    } else {
        jinja_value list = jinja_list(run, value);
        size_t count = 0;
        for (const jinja_node *part = target->list; part; part = part->next, count++) {
            if (count < list.length) {
                assign(run, scope, part, list.items[count]);
            }
        }
        if (count != list.length) {
            jinja_fail(run, FATA_INVALID, "cannot unpack %zu values into %zu names", list.length,
                       count);
        }
    }
}

/* Filters items until `wanted` have passed or none are left, and returns how many have passed. The
 * loop's `if` is evaluated lazily, because it may read a namespace that the body changes. */
static size_t loop_fill(jinja_run *run, jinja_loop *loop, size_t wanted) {
    if (!loop->node->condition) {
        return loop->source_length;
    }
    while (loop->kept.length / sizeof(jinja_value) < wanted &&
           loop->examined < loop->source_length && jinja_ok(run)) {
        jinja_value item = jinja_at(loop->source, loop->examined++);
        assign(run, &loop->filter_scope, loop->node->left, item);
        if (jinja_truth(jinja_eval(run, &loop->filter_scope, loop->node->condition))) {
            jinja_push(run, &loop->kept, item);
        }
    }
    return loop->kept.length / sizeof(jinja_value);
}

static bool loop_has(jinja_run *run, jinja_loop *loop, size_t index) {
    return index < loop_fill(run, loop, index + 1);
}

static jinja_value loop_item(const jinja_loop *loop, size_t index) {
    return jinja_at(loop->node->condition ? jinja_collect(JINJA_LIST, loop->kept) : loop->source,
                    index);
}

jinja_value jinja_loop_attribute(jinja_run *run, jinja_loop *loop, jinja_value name) {
    size_t index = loop->index;
    if (jinja_is_among(name, "index0 index")) {
        return jinja_int((int64_t)index + jinja_is_word(name, "index"));
    }
    if (jinja_is_word(name, "first")) {
        return jinja_bool(index == 0);
    }
    if (jinja_is_word(name, "last")) {
        return jinja_bool(!loop_has(run, loop, index + 1));
    }
    if (jinja_is_word(name, "length")) {
        return jinja_int((int64_t)loop_fill(run, loop, SIZE_MAX));
    }
    if (jinja_is_among(name, "revindex0 revindex")) {
        return jinja_int((int64_t)(loop_fill(run, loop, SIZE_MAX) - index) -
                         jinja_is_word(name, "revindex0"));
    }
    if (jinja_is_among(name, "depth0 depth")) {
        return jinja_int(jinja_is_word(name, "depth"));
    }
    if (jinja_is_word(name, "previtem") && index > 0) {
        return loop_item(loop, index - 1);
    }
    if (jinja_is_word(name, "nextitem") && loop_has(run, loop, index + 1)) {
        return loop_item(loop, index + 1);
    }
    if (jinja_is_word(name, "changed")) {
        return jinja_refuse(run, "loop method", name);
    }
    return jinja_missing(name);
}

static flow run_for(jinja_run *run, jinja_scope *scope, const jinja_node *n, jinja_buffer *out) {
    jinja_value source = jinja_eval(run, scope, n->right);
    jinja_loop *loop = jinja_alloc(run, sizeof *loop);
    loop->node = n;
    loop->filter_scope.outer = scope;
    loop->source = source.kind == JINJA_RANGE ? source : jinja_list(run, source);
    loop->source_length = jinja_length(run, loop->source);
    jinja_scope *inner = scope_new(run, scope);
    /* Jinja runs `else` unless some pass reached the end of the body. */
    bool completed = false;
    flow ending = FLOW_NEXT;
    for (size_t i = 0; ending != FLOW_BREAK && loop_has(run, loop, i) && jinja_charge(run, 1);
         i++) {
        loop->index = i;
        inner->variables.length = 0;
        jinja_store(run, &inner->variables, jinja_word("loop"),
                    (jinja_value){.kind = JINJA_LOOP, .loop = loop});
        assign(run, inner, n->left, loop_item(loop, i));
        ending = run_block(run, inner, n->body, out);
        completed |= ending == FLOW_NEXT;
    }
    return completed || !n->list ? FLOW_NEXT : run_block(run, scope_new(run, scope), n->list, out);
}

static flow run_if(jinja_run *run, jinja_scope *scope, const jinja_node *n, jinja_buffer *out) {
    for (const jinja_node *branch = n->list; branch; branch = branch->next) {
        if (!branch->condition || jinja_truth(jinja_eval(run, scope, branch->condition))) {
            return run_block(run, scope, branch->body, out);
        }
    }
    return FLOW_NEXT;
}

static flow run_capture(jinja_run *run, jinja_scope *scope, const jinja_node *n,
                        jinja_buffer *out) {
    jinja_buffer text = {0};
    jinja_scope *inner = scope_new(run, scope);
    flow ending = run_block(run, inner, n->body, &text);
    if (ending == FLOW_NEXT) {
        jinja_value value = jinja_eval_block_filters(run, inner, n->right, jinja_text(text));
        if (n->left) {
            assign(run, scope, n->left, value);
        } else {
            jinja_print(run, out, value);
        }
    }
    return ending;
}

static flow run_scope(jinja_run *run, jinja_scope *scope, const jinja_node *n, jinja_buffer *out) {
    jinja_scope *inner = scope_new(run, scope);
    for (const jinja_node *set = n->list; set; set = set->next) {
        assign(run, inner, set->left, jinja_eval(run, scope, set->right));
    }
    return run_block(run, inner, n->body, out);
}

static flow run_statement(jinja_run *run, jinja_scope *scope, const jinja_node *n,
                          jinja_buffer *out) {
    switch (n->kind) {
    case JINJA_NODE_IF:
        return run_if(run, scope, n, out);
    case JINJA_NODE_FOR:
        return run_for(run, scope, n, out);
    case JINJA_NODE_CAPTURE:
        return run_capture(run, scope, n, out);
    case JINJA_NODE_SCOPE:
        return run_scope(run, scope, n, out);
    case JINJA_NODE_BREAK:
        return FLOW_BREAK;
    case JINJA_NODE_CONTINUE:
        return FLOW_CONTINUE;
    case JINJA_NODE_SET:
        assign(run, scope, n->left, jinja_eval(run, scope, n->right));
        return FLOW_NEXT;
    case JINJA_NODE_MACRO:
        jinja_store(run, &scope->variables, n->value,
                    (jinja_value){.kind = JINJA_MACRO, .macro = {n, scope}});
        return FLOW_NEXT;
    default:
        jinja_print(run, out, jinja_eval(run, scope, n->right));
        return FLOW_NEXT;
    }
}

static flow run_block(jinja_run *run, jinja_scope *scope, const jinja_node *n, jinja_buffer *out) {
    flow ending = FLOW_NEXT;
    if (jinja_enter(run)) {
        for (; n && ending == FLOW_NEXT && jinja_charge(run, 1); n = n->next) {
            ending = run_statement(run, scope, n, out);
        }
        jinja_leave(run);
    }
    return ending;
}

void jinja_execute(jinja_run *run, jinja_scope *scope, const jinja_node *statements,
                   jinja_buffer *out) {
    run_block(run, scope, statements, out);
}

/* Binds varargs and kwargs to the arguments that no parameter took. The parameters took the first
 * `used` positional ones. */
static void bind_extras(jinja_run *run, jinja_scope *scope, const jinja_node *macro,
                        jinja_arguments arguments, size_t used) {
    jinja_buffer varargs = {0};
    jinja_buffer kwargs = {0};
    for (size_t i = used; i < arguments.positional.length; i++) {
        jinja_push(run, &varargs, arguments.positional.items[i]);
    }
    for (size_t i = 0; i < arguments.keywords.length && jinja_ok(run); i++) {
        const jinja_value *pair = &arguments.keywords.items[2 * i];
        size_t position = 0;
        const jinja_node *parameter = macro->list;
        for (; parameter && !jinja_equal(run, parameter->value, pair[0]);
             parameter = parameter->next) {
            position++;
        }
        if (!parameter || position < used) {
            jinja_store(run, &kwargs, pair[0], pair[1]);
            if (!macro->uses_kwargs) {
                jinja_fail(run, FATA_INVALID, "the macro '%.*s' takes no keyword argument '%.*s'",
                           JINJA_SHOW(macro->value), JINJA_SHOW(pair[0]));
            }
        }
    }
    if (macro->uses_kwargs) {
        jinja_store(run, &scope->variables, jinja_word("kwargs"),
                    jinja_collect(JINJA_DICT, kwargs));
    }
    if (macro->uses_varargs) {
        jinja_store(run, &scope->variables, jinja_word("varargs"),
                    jinja_collect(JINJA_TUPLE, varargs));
    } else if (varargs.length) {
        jinja_fail(run, FATA_INVALID, "the macro '%.*s' takes at most %zu arguments, found %zu",
                   JINJA_SHOW(macro->value), used, arguments.positional.length);
    }
}

jinja_value jinja_call_macro(jinja_run *run, jinja_value macro, jinja_arguments arguments) {
    const jinja_node *n = macro.macro.node;
    jinja_scope *scope = scope_new(run, macro.macro.scope);
    size_t used = 0;
    for (const jinja_node *parameter = n->list; parameter; parameter = parameter->next) {
        jinja_value name = parameter->value;
        const jinja_value *given = used < arguments.positional.length
                                       ? &arguments.positional.items[used++]
                                       : jinja_find(run, arguments.keywords, name);
        jinja_store(run, &scope->variables, name, given ? *given : jinja_missing(name));
    }
    bind_extras(run, scope, n, arguments, used);
    /* Defaults come last, because they may read the other parameters. */
    size_t position = 0;
    for (const jinja_node *parameter = n->list; parameter;
         parameter = parameter->next, position++) {
        if (parameter->left && position >= used &&
            !jinja_find(run, arguments.keywords, parameter->value)) {
            jinja_store(run, &scope->variables, parameter->value,
                        jinja_eval(run, scope, parameter->left));
        }
    }
    jinja_buffer text = {0};
    run_block(run, scope, n->body, &text);
    return jinja_text(text);
}
