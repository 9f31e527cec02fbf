/* Evaluates expressions. `run->at` is set after a node's operands are evaluated, so that an error
 * points at the node itself. */
#include "jinja/eval.h"

enum { INLINE_ARGUMENTS = 4 };

static jinja_value look_up(jinja_run *run, const jinja_scope *scope, jinja_value name) {
    for (; scope; scope = scope->outer) {
        const jinja_value *found =
            jinja_find(run, jinja_collect(JINJA_DICT, scope->variables), name);
        if (found) {
            return *found;
        }
    }
    const jinja_builtin *global = jinja_find_global(name);
    if (global) {
        return (jinja_value){.kind = JINJA_BUILTIN, .function = {global, NULL}};
    }
    return jinja_missing(name);
}

static jinja_value eval_collection(jinja_run *run, jinja_scope *scope, const jinja_node *n) {
    jinja_buffer items = {0};
    for (const jinja_node *item = n->list; item; item = item->next) {
        jinja_value value = jinja_eval(run, scope, item);
        if (n->kind == JINJA_NODE_DICT) {
            item = item->next;
            jinja_store(run, &items, value, jinja_eval(run, scope, item));
        } else {
            jinja_push(run, &items, value);
        }
    }
    if (n->kind == JINJA_NODE_DICT) {
        return jinja_collect(JINJA_DICT, items);
    }
    return jinja_collect(n->kind == JINJA_NODE_LIST ? JINJA_LIST : JINJA_TUPLE, items);
}

static void add_keyword(jinja_run *run, jinja_buffer *keywords, jinja_value name,
                        jinja_value value) {
    size_t before = keywords->length;
    if (name.kind != JINJA_STRING) {
        jinja_wrong_type(run, "a keyword", "a string", name);
        return;
    }
    jinja_store(run, keywords, name, value);
    if (keywords->length == before) {
        jinja_fail(run, FATA_INVALID, "the argument '%.*s' is given twice", JINJA_SHOW(name));
    }
}

static void unpack(jinja_run *run, jinja_op op, jinja_value source, jinja_buffer *positional,
                   jinja_buffer *keywords) {
    if (op == JINJA_OP_MUL) {
        jinja_value list = jinja_list(run, source);
        jinja_append(run, positional, list.items, list.length * sizeof *list.items);
    } else if (source.kind == JINJA_DICT) {
        for (size_t i = 0; i < source.length && jinja_ok(run); i++) {
            add_keyword(run, keywords, source.items[2 * i], source.items[2 * i + 1]);
        }
    } else {
        jinja_wrong_type(run, "'**'", "a dict", source);
    }
}

/* Calls a macro, or else a built-in on `self`, with the arguments of `n`. */
static jinja_value apply(jinja_run *run, jinja_scope *scope, const jinja_node *n,
                         const jinja_builtin *builtin, jinja_value self) {
    /* The arena never frees, so the usual few arguments are kept on the stack. */
    jinja_value on_stack[INLINE_ARGUMENTS];
    jinja_buffer positional = {.bytes = (char *)on_stack, .capacity = sizeof on_stack};
    jinja_buffer keywords = {0};
    for (const jinja_node *a = n->list; a; a = a->next) {
        if (a->kind == JINJA_NODE_KEYWORD) {
            add_keyword(run, &keywords, a->value, jinja_eval(run, scope, a->left));
        } else if (a->kind == JINJA_NODE_UNPACK) {
            unpack(run, a->op, jinja_eval(run, scope, a->left), &positional, &keywords);
        } else {
            jinja_push(run, &positional, jinja_eval(run, scope, a));
        }
    }
    jinja_arguments arguments = {jinja_collect(JINJA_TUPLE, positional),
                                 jinja_collect(JINJA_DICT, keywords)};
    run->at = n->at;
    return builtin ? jinja_invoke(run, builtin, self, arguments)
                   : jinja_call_macro(run, self, arguments);
}

static jinja_value eval_call(jinja_run *run, jinja_scope *scope, const jinja_node *n) {
    jinja_value callee;
    if (n->left->kind == JINJA_NODE_ATTRIBUTE) {
        jinja_value self = jinja_eval(run, scope, n->left->left);
        jinja_value name = n->left->value;
        const jinja_builtin *method = jinja_find_method(self, name);
        if (method) {
            return apply(run, scope, n, method, self);
        }
        run->at = n->at;
        if (jinja_is_mutator(self, name)) {
            return JINJA_INVALID(run, "'%.*s' would change a %s, which templates may not do",
                                 JINJA_SHOW(name), jinja_kind_name(self));
        }
        callee = jinja_attribute(run, self, name);
    } else {
        callee = jinja_eval(run, scope, n->left);
    }
    if (callee.kind == JINJA_MACRO) {
        return apply(run, scope, n, NULL, callee);
    }
    if (callee.kind == JINJA_BUILTIN) {
        return apply(run, scope, n, callee.function.builtin,
                     callee.function.self ? *callee.function.self : jinja_none());
    }
    run->at = n->at;
    return jinja_wrong_type(run, "a call", "a function or macro", callee);
}

static jinja_value apply_named(jinja_run *run, jinja_scope *scope, const jinja_node *n,
                               jinja_value operand) {
    run->at = n->at;
    return n->builtin
               ? apply(run, scope, n, n->builtin, operand)
               : jinja_refuse(run, n->kind == JINJA_NODE_FILTER ? "filter" : "test", n->value);
}

jinja_value jinja_eval_block_filters(jinja_run *run, jinja_scope *scope, const jinja_node *filters,
                                     jinja_value text) {
    if (!filters || !jinja_enter(run)) {
        return text;
    }
    jinja_value result =
        apply_named(run, scope, filters, jinja_eval_block_filters(run, scope, filters->left, text));
    jinja_leave(run);
    return result;
}

static jinja_value eval_comparisons(jinja_run *run, jinja_scope *scope, const jinja_node *link,
                                    jinja_value left) {
    for (; link; link = link->next) {
        jinja_value right = jinja_eval(run, scope, link->right);
        run->at = link->at;
        if (!jinja_truth(jinja_operate(run, link->op, left, right))) {
            return jinja_bool(false);
        }
        left = right;
    }
    return jinja_bool(true);
}

static jinja_value eval_slice(jinja_run *run, jinja_scope *scope, const jinja_node *n,
                              jinja_value left) {
    jinja_value start = jinja_eval(run, scope, n->list);
    jinja_value stop = jinja_eval(run, scope, n->list->next);
    jinja_value step = jinja_eval(run, scope, n->list->next->next);
    run->at = n->at;
    return jinja_slice(run, left, start, stop, step);
}

static jinja_value eval_binary(jinja_run *run, jinja_scope *scope, const jinja_node *n,
                               jinja_value left) {
    if (n->kind == JINJA_NODE_BINARY && (n->op == JINJA_OP_AND || n->op == JINJA_OP_OR)) {
        return jinja_truth(left) == (n->op == JINJA_OP_OR) ? left
                                                           : jinja_eval(run, scope, n->right);
    }
    jinja_value right = jinja_eval(run, scope, n->right);
    run->at = n->at;
    return n->kind == JINJA_NODE_ITEM ? jinja_item(run, left, right)
                                      : jinja_operate(run, n->op, left, right);
}

static jinja_value eval_node(jinja_run *run, jinja_scope *scope, const jinja_node *n) {
    switch (n->kind) {
    case JINJA_NODE_LITERAL:
        return n->value;
    case JINJA_NODE_NAME:
        return look_up(run, scope, n->value);
    case JINJA_NODE_LIST:
    case JINJA_NODE_TUPLE:
    case JINJA_NODE_DICT:
        return eval_collection(run, scope, n);
    case JINJA_NODE_CALL:
        return eval_call(run, scope, n);
    case JINJA_NODE_CHOICE: {
        const jinja_node *chosen =
            jinja_truth(jinja_eval(run, scope, n->condition)) ? n->left : n->right;
        return chosen ? jinja_eval(run, scope, chosen) : jinja_undefined();
    }
    default:
        break;
    }
    jinja_value left = jinja_eval(run, scope, n->left);
    run->at = n->at;
    switch (n->kind) {
    case JINJA_NODE_ATTRIBUTE:
        return jinja_attribute(run, left, n->value);
    case JINJA_NODE_SLICE:
        return eval_slice(run, scope, n, left);
    case JINJA_NODE_FILTER:
    case JINJA_NODE_TEST:
        return apply_named(run, scope, n, left);
    case JINJA_NODE_NOT:
        return jinja_bool(!jinja_truth(left));
    case JINJA_NODE_SIGN:
        return jinja_sign(run, left, n->op == JINJA_OP_SUB);
    case JINJA_NODE_COMPARE:
        return eval_comparisons(run, scope, n->list, left);
    default:
        return eval_binary(run, scope, n, left);
    }
}

jinja_value jinja_eval(jinja_run *run, jinja_scope *scope, const jinja_node *n) {
    run->at = n->at;
    if (!jinja_enter(run)) {
        return jinja_undefined();
    }
    jinja_value result = eval_node(run, scope, n);
    jinja_leave(run);
    return result;
}
