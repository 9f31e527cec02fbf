/* Expressions, by recursive descent with Jinja's precedence, which is not quite Python's. */
#include "jinja/builtins/builtin.h"
#include "jinja/parser.h"

static jinja_node *literal(jinja_parser *p, jinja_value value) {
    jinja_node *n = jinja_node_new(p, JINJA_NODE_LITERAL);
    n->value = value;
    return n;
}

static jinja_node *wrap(jinja_parser *p, jinja_node_kind kind, jinja_node *left) {
    jinja_node *n = jinja_node_new(p, kind);
    n->left = left;
    return n;
}

/* Whether another item follows in a bracketed list, which may end in a comma. */
static bool has_item(jinja_parser *p, bool first, const char *closer) {
    if ((first || jinja_accept(p, ",")) && !jinja_sees(p, closer)) {
        return jinja_ok(p->run);
    }
    jinja_expect(p, closer);
    return false;
}

static jinja_node *parse_collection(jinja_parser *p, jinja_node_kind kind, const char *closer) {
    jinja_node *n = jinja_node_new(p, kind);
    for (jinja_node **tail = &n->list; has_item(p, tail == &n->list, closer);
         tail = &(*tail)->next) {
        *tail = jinja_parse_expression(p, true);
        if (kind == JINJA_NODE_DICT) {
            jinja_expect(p, ":");
            tail = &(*tail)->next;
            *tail = jinja_parse_expression(p, true);
        }
    }
    return n;
}

static jinja_node *parse_name(jinja_parser *p) {
    jinja_node *n = jinja_node_new(p, JINJA_NODE_LITERAL);
    jinja_value name = jinja_expect_name(p);
    if (jinja_is_among(name, "true True false False")) {
        n->value = jinja_bool(jinja_is_among(name, "true True"));
    } else if (jinja_is_among(name, "none None")) {
        n->value = jinja_none();
    } else {
        n->kind = JINJA_NODE_NAME;
        n->value = name;
        if (p->macro) {
            p->macro->uses_varargs |= jinja_is_word(name, "varargs");
            p->macro->uses_kwargs |= jinja_is_word(name, "kwargs");
        }
    }
    return n;
}

static bool sees_literal(jinja_parser *p, jinja_kind kind) {
    return jinja_peek(p)->kind == JINJA_TOKEN_LITERAL && p->next->value.kind == kind;
}

static jinja_node *parse_primary(jinja_parser *p) {
    if (jinja_peek(p)->kind == JINJA_TOKEN_NAME) {
        return parse_name(p);
    }
    if (jinja_accept(p, "[")) {
        return parse_collection(p, JINJA_NODE_LIST, "]");
    }
    if (jinja_accept(p, "{")) {
        return parse_collection(p, JINJA_NODE_DICT, "}");
    }
    if (jinja_accept(p, "(")) {
        jinja_node *inner =
            jinja_sees(p, ")") ? jinja_node_new(p, JINJA_NODE_TUPLE) : jinja_parse_tuple(p, true);
        jinja_expect(p, ")");
        return inner;
    }
    jinja_node *n = literal(p, jinja_none());
    if (sees_literal(p, JINJA_STRING)) {
        jinja_buffer text = {0};
        for (; sees_literal(p, JINJA_STRING); p->next++) {
            jinja_append(p->run, &text, p->next->value.bytes, p->next->value.length);
        }
        n->value = jinja_text(text);
    } else if (jinja_peek(p)->kind == JINJA_TOKEN_LITERAL) {
        n->value = p->next++->value;
    } else {
        jinja_unexpected(p, "an expression");
    }
    return n;
}

/* After the opening bracket. */
static jinja_node *parse_arguments(jinja_parser *p) {
    jinja_node *first = NULL;
    bool had_keyword = false;
    for (jinja_node **tail = &first; has_item(p, tail == &first, ")"); tail = &(*tail)->next) {
        if (jinja_sees(p, "*") || jinja_sees(p, "**")) {
            *tail = jinja_node_new(p, JINJA_NODE_UNPACK);
            (*tail)->op = jinja_sees(p, "*") ? JINJA_OP_MUL : JINJA_OP_POW;
            p->next++;
            (*tail)->left = jinja_parse_expression(p, true);
        } else if (jinja_peek(p)->kind == JINJA_TOKEN_NAME &&
                   p->next[1].kind == JINJA_TOKEN_SYMBOL && jinja_is_word(p->next[1].value, "=")) {
            had_keyword = true;
            *tail = jinja_node_new(p, JINJA_NODE_KEYWORD);
            (*tail)->value = jinja_expect_name(p);
            jinja_expect(p, "=");
            (*tail)->left = jinja_parse_expression(p, true);
        } else {
            if (had_keyword) {
                jinja_unexpected(p, "a keyword argument");
            }
            *tail = jinja_parse_expression(p, true);
        }
    }
    return first;
}

static jinja_node *parse_bound(jinja_parser *p) {
    return jinja_sees(p, ":") || jinja_sees(p, "]") ? literal(p, jinja_none())
                                                    : jinja_parse_expression(p, true);
}

static jinja_node *parse_subscript(jinja_parser *p, jinja_node *left) {
    jinja_node *n = wrap(p, JINJA_NODE_ITEM, left);
    jinja_expect(p, "[");
    jinja_node *first = jinja_sees(p, ":") ? literal(p, jinja_none()) : jinja_parse_tuple(p, true);
    if (jinja_accept(p, ":")) {
        n->kind = JINJA_NODE_SLICE;
        n->list = first;
        first->next = parse_bound(p);
        first->next->next = jinja_accept(p, ":") ? parse_bound(p) : literal(p, jinja_none());
    } else {
        n->right = first;
    }
    jinja_expect(p, "]");
    return n;
}

static jinja_node *parse_call(jinja_parser *p, jinja_node *callee) {
    jinja_node *n = wrap(p, JINJA_NODE_CALL, callee);
    n->at = callee->at;
    jinja_expect(p, "(");
    n->list = parse_arguments(p);
    return n;
}

static jinja_node *parse_postfix(jinja_parser *p, jinja_node *n) {
    for (;;) {
        if (jinja_sees(p, "[")) {
            n = parse_subscript(p, n);
        } else if (jinja_sees(p, "(")) {
            n = parse_call(p, n);
        } else if (!jinja_accept(p, ".")) {
            return n;
        } else if (sees_literal(p, JINJA_INT)) {
            n = wrap(p, JINJA_NODE_ITEM, n);
            n->right = parse_primary(p);
        } else {
            n = wrap(p, JINJA_NODE_ATTRIBUTE, n);
            n->value = jinja_expect_name(p);
        }
    }
}

jinja_node *jinja_parse_filter(jinja_parser *p, jinja_node *operand) {
    jinja_node *n = wrap(p, JINJA_NODE_FILTER, operand);
    n->value = jinja_expect_name(p);
    n->builtin = jinja_find_filter(n->value);
    if (jinja_accept(p, "(")) {
        n->list = parse_arguments(p);
    }
    return n;
}

/* A test takes one argument without brackets, as in `x is divisibleby 3`. */
static bool sees_bare_argument(jinja_parser *p) {
    const jinja_token *t = jinja_peek(p);
    return t->kind == JINJA_TOKEN_LITERAL || jinja_sees(p, "[") || jinja_sees(p, "{") ||
           (t->kind == JINJA_TOKEN_NAME && !jinja_is_among(t->value, "else or and"));
}

static jinja_node *parse_test(jinja_parser *p, jinja_node *operand) {
    bool negated = jinja_accept(p, "not");
    jinja_node *n = wrap(p, JINJA_NODE_TEST, operand);
    n->value = jinja_expect_name(p);
    n->builtin = jinja_find_test(n->value);
    if (jinja_accept(p, "(")) {
        n->list = parse_arguments(p);
    } else if (sees_bare_argument(p)) {
        n->list = parse_postfix(p, parse_primary(p));
    }
    return negated ? wrap(p, JINJA_NODE_NOT, n) : n;
}

static jinja_node *parse_signed(jinja_parser *p) {
    if (!jinja_sees(p, "-") && !jinja_sees(p, "+")) {
        return parse_postfix(p, parse_primary(p));
    }
    jinja_node *n = jinja_node_new(p, JINJA_NODE_SIGN);
    n->op = jinja_sees(p, "-") ? JINJA_OP_SUB : JINJA_OP_ADD;
    p->next++;
    if (jinja_enter(p->run)) {
        n->left = parse_signed(p);
        jinja_leave(p->run);
    }
    return n;
}

static jinja_node *parse_filtered(jinja_parser *p) {
    for (jinja_node *n = parse_signed(p);;) {
        if (jinja_accept(p, "|")) {
            n = jinja_parse_filter(p, n);
        } else if (jinja_accept(p, "is")) {
            n = parse_test(p, n);
        } else if (jinja_sees(p, "(")) {
            n = parse_call(p, n);
        } else {
            return n;
        }
    }
}

/* Takes an operator of this level, and returns its node with no operands yet; else NULL. */
static jinja_node *accept_operator(jinja_parser *p, jinja_level level) {
    for (jinja_op op = 0; op < JINJA_OP_COUNT; op++) {
        if (jinja_op_table[op].level == level &&
            jinja_sees(p, op == JINJA_OP_NOT_IN ? "not" : jinja_op_table[op].spelling)) {
            jinja_node *n = jinja_node_new(p, JINJA_NODE_BINARY);
            n->op = op;
            p->next++;
            if (op == JINJA_OP_NOT_IN) {
                jinja_expect(p, "in");
            }
            return n;
        }
    }
    return NULL;
}

static jinja_node *parse_level(jinja_parser *p, jinja_level level) {
    if (level == JINJA_LEVEL_UNARY) {
        return parse_filtered(p);
    }
    if (level == JINJA_LEVEL_NOT && jinja_accept(p, "not")) {
        jinja_node *n = jinja_node_new(p, JINJA_NODE_NOT);
        if (jinja_enter(p->run)) {
            n->left = parse_level(p, level);
            jinja_leave(p->run);
        }
        return n;
    }
    jinja_node *n = parse_level(p, level + 1);
    jinja_node **chain = NULL;
    for (jinja_node *link; (link = accept_operator(p, level));) {
        link->right = parse_level(p, level + 1);
        if (level != JINJA_LEVEL_COMPARE) {
            link->left = n;
            n = link;
            continue;
        }
        if (!chain) {
            n = wrap(p, JINJA_NODE_COMPARE, n);
            chain = &n->list;
        }
        *chain = link;
        chain = &link->next;
    }
    return n;
}

jinja_node *jinja_parse_expression(jinja_parser *p, bool choice) {
    if (!jinja_enter(p->run)) {
        return literal(p, jinja_none());
    }
    jinja_node *n = parse_level(p, JINJA_LEVEL_OR);
    while (choice && jinja_accept(p, "if")) {
        n = wrap(p, JINJA_NODE_CHOICE, n);
        n->condition = parse_level(p, JINJA_LEVEL_OR);
        n->right = jinja_accept(p, "else") ? jinja_parse_expression(p, true) : NULL;
    }
    jinja_leave(p->run);
    return n;
}

jinja_node *jinja_parse_tuple(jinja_parser *p, bool choice) {
    jinja_node *last = jinja_parse_expression(p, choice);
    if (!jinja_sees(p, ",")) {
        return last;
    }
    jinja_node *n = jinja_node_new(p, JINJA_NODE_TUPLE);
    n->list = last;
    while (jinja_accept(p, ",") && !jinja_sees(p, ")") &&
           jinja_peek(p)->kind != JINJA_TOKEN_CLOSE) {
        last->next = jinja_parse_expression(p, choice);
        last = last->next;
    }
    return n;
}
