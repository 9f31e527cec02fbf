/* Reading tokens, and parsing statements. */
#include "jinja/parser.h"

const jinja_token *jinja_peek(jinja_parser *p) {
    static const jinja_token end = {.value.bytes = ""};
    if (!jinja_ok(p->run)) {
        p->next = &end;
    }
    p->run->at = p->next->at;
    return p->next;
}

bool jinja_sees(jinja_parser *p, const char *spelling) {
    const jinja_token *t = jinja_peek(p);
    return t->kind != JINJA_TOKEN_TEXT && t->kind != JINJA_TOKEN_LITERAL &&
           jinja_is_word(t->value, spelling);
}

bool jinja_accept(jinja_parser *p, const char *spelling) {
    bool found = jinja_sees(p, spelling);
    p->next += found;
    return found;
}

void jinja_unexpected(jinja_parser *p, const char *expected) {
    const jinja_token *t = jinja_peek(p);
    if (t->kind == JINJA_TOKEN_END) {
        jinja_fail(p->run, FATA_INVALID, "expected %s, found the end of the template", expected);
    } else if (t->kind == JINJA_TOKEN_LITERAL) {
        jinja_fail(p->run, FATA_INVALID, "expected %s, found a literal %s", expected,
                   jinja_kind_name(t->value));
    } else {
        jinja_fail(p->run, FATA_INVALID, "expected %s, found '%.*s'", expected,
                   JINJA_SHOW(t->value));
    }
}

void jinja_expect(jinja_parser *p, const char *spelling) {
    if (!jinja_accept(p, spelling)) {
        jinja_unexpected(p, arena_printf(&p->run->arena, "'%s'", spelling));
    }
}

jinja_value jinja_expect_name(jinja_parser *p) {
    if (jinja_peek(p)->kind == JINJA_TOKEN_NAME) {
        return p->next++->value;
    }
    jinja_unexpected(p, "a name");
    return jinja_word("");
}

jinja_node *jinja_node_new(jinja_parser *p, jinja_node_kind kind) {
    jinja_node *n = jinja_alloc(p->run, sizeof *n);
    n->kind = kind;
    n->at = jinja_peek(p)->at;
    return n;
}

static jinja_node *parse_statements(jinja_parser *p);

/* From the end of a tag to the name of the tag that ends or divides its block. */
static jinja_node *parse_block(jinja_parser *p) {
    jinja_accept(p, ":");
    jinja_expect(p, "%}");
    if (!jinja_enter(p->run)) {
        return NULL;
    }
    jinja_node *body = parse_statements(p);
    jinja_leave(p->run);
    return body;
}

static jinja_node *parse_targets(jinja_parser *p);

static jinja_node *parse_target(jinja_parser *p) {
    jinja_node *n = jinja_node_new(p, JINJA_NODE_NAME);
    if (jinja_accept(p, "(") && jinja_enter(p->run)) {
        n = parse_targets(p);
        jinja_expect(p, ")");
        jinja_leave(p->run);
        return n;
    }
    n->value = jinja_expect_name(p);
    if (jinja_is_among(n->value, "true True false False none None")) {
        p->run->at = n->at;
        jinja_fail(p->run, FATA_INVALID, "cannot assign to '%.*s'", JINJA_SHOW(n->value));
    }
    if (!jinja_accept(p, ".")) {
        return n;
    }
    jinja_node *member = jinja_node_new(p, JINJA_NODE_ATTRIBUTE);
    member->left = n;
    member->value = jinja_expect_name(p);
    return member;
}

static jinja_node *parse_targets(jinja_parser *p) {
    jinja_node *last = parse_target(p);
    if (!jinja_sees(p, ",")) {
        return last;
    }
    jinja_node *n = jinja_node_new(p, JINJA_NODE_TUPLE);
    n->list = last;
    while (jinja_accept(p, ",") && !jinja_sees(p, ")")) {
        last->next = parse_target(p);
        last = last->next;
    }
    return n;
}

static void parse_if(jinja_parser *p, jinja_node *n) {
    jinja_node **tail = &n->list;
    do {
        *tail = jinja_node_new(p, JINJA_NODE_IF);
        (*tail)->condition = jinja_parse_tuple(p, false);
        (*tail)->body = parse_block(p);
        tail = &(*tail)->next;
    } while (jinja_accept(p, "elif"));
    if (jinja_accept(p, "else")) {
        *tail = jinja_node_new(p, JINJA_NODE_IF);
        (*tail)->body = parse_block(p);
    }
    jinja_expect(p, "endif");
}

static void parse_for(jinja_parser *p, jinja_node *n) {
    n->left = parse_targets(p);
    jinja_expect(p, "in");
    n->right = jinja_parse_tuple(p, false);
    if (jinja_accept(p, "if")) {
        n->condition = jinja_parse_expression(p, true);
    }
    if (jinja_sees(p, "recursive")) {
        jinja_fail(p->run, FATA_UNSUPPORTED, "recursive loops are not supported");
    }
    bool in_loop = p->in_loop;
    p->in_loop = true;
    n->body = parse_block(p);
    p->in_loop = in_loop;
    if (jinja_accept(p, "else")) {
        n->list = parse_block(p);
    }
    jinja_expect(p, "endfor");
}

static void parse_capture(jinja_parser *p, jinja_node *n, const char *end) {
    n->kind = JINJA_NODE_CAPTURE;
    while (jinja_accept(p, "|")) {
        n->right = jinja_parse_filter(p, n->right);
    }
    n->body = parse_block(p);
    jinja_expect(p, end);
}

static void parse_set(jinja_parser *p, jinja_node *n) {
    n->left = parse_targets(p);
    if (jinja_accept(p, "=")) {
        n->right = jinja_parse_tuple(p, true);
    } else {
        parse_capture(p, n, "endset");
    }
}

static void parse_filter_block(jinja_parser *p, jinja_node *n) {
    n->right = jinja_parse_filter(p, NULL);
    parse_capture(p, n, "endfilter");
}

static void parse_with(jinja_parser *p, jinja_node *n) {
    for (jinja_node **tail = &n->list; jinja_ok(p->run) && !jinja_sees(p, "%}");
         tail = &(*tail)->next) {
        if (n->list) {
            jinja_expect(p, ",");
        }
        *tail = jinja_node_new(p, JINJA_NODE_SET);
        (*tail)->left = parse_targets(p);
        jinja_expect(p, "=");
        (*tail)->right = jinja_parse_expression(p, true);
    }
    n->body = parse_block(p);
    jinja_expect(p, "endwith");
}

/* The body of a function, out of which `break` cannot reach. */
static jinja_node *parse_detached_block(jinja_parser *p, jinja_node *macro) {
    jinja_parser outer = *p;
    p->in_loop = false;
    p->macro = macro;
    jinja_node *body = parse_block(p);
    p->in_loop = outer.in_loop;
    p->macro = outer.macro;
    return body;
}

static void parse_generation(jinja_parser *p, jinja_node *n) {
    n->body = parse_detached_block(p, NULL);
    jinja_expect(p, "endgeneration");
}

static void parse_macro(jinja_parser *p, jinja_node *n) {
    n->value = jinja_expect_name(p);
    jinja_expect(p, "(");
    for (jinja_node **tail = &n->list; jinja_ok(p->run) && !jinja_accept(p, ")");
         tail = &(*tail)->next) {
        if (n->list) {
            jinja_expect(p, ",");
        }
        *tail = jinja_node_new(p, JINJA_NODE_KEYWORD);
        (*tail)->value = jinja_expect_name(p);
        (*tail)->left = jinja_accept(p, "=") ? jinja_parse_expression(p, true) : NULL;
    }
    n->body = parse_detached_block(p, n);
    for (const jinja_node *parameter = n->list; parameter; parameter = parameter->next) {
        n->uses_varargs &= !jinja_is_word(parameter->value, "varargs");
        n->uses_kwargs &= !jinja_is_word(parameter->value, "kwargs");
    }
    jinja_expect(p, "endmacro");
}

static void parse_jump(jinja_parser *p, jinja_node *n) {
    if (!p->in_loop) {
        p->run->at = n->at;
        jinja_fail(p->run, FATA_INVALID, "'%s' outside a loop",
                   n->kind == JINJA_NODE_BREAK ? "break" : "continue");
    }
}

static const struct {
    const char *name;
    jinja_node_kind kind;
    void (*parse)(jinja_parser *p, jinja_node *n);
} tags[] = {
    {"if", JINJA_NODE_IF, parse_if},
    {"for", JINJA_NODE_FOR, parse_for},
    {"set", JINJA_NODE_SET, parse_set},
    {"filter", JINJA_NODE_CAPTURE, parse_filter_block},
    {"with", JINJA_NODE_SCOPE, parse_with},
    {"generation", JINJA_NODE_SCOPE, parse_generation},
    {"macro", JINJA_NODE_MACRO, parse_macro},
    {"break", JINJA_NODE_BREAK, parse_jump},
    {"continue", JINJA_NODE_CONTINUE, parse_jump},
};

/* After `{%`. NULL when the tag starts no statement, and so belongs to the enclosing one. */
static jinja_node *parse_tag(jinja_parser *p) {
    for (int i = 0; i < COUNT_OF(tags); i++) {
        if (jinja_sees(p, tags[i].name)) {
            jinja_node *n = jinja_node_new(p, tags[i].kind);
            p->next++;
            tags[i].parse(p, n);
            jinja_expect(p, "%}");
            return n;
        }
    }
    const jinja_token *t = jinja_peek(p);
    if (t->kind == JINJA_TOKEN_NAME &&
        jinja_is_among(t->value, "autoescape block call extends from import include print")) {
        jinja_fail(p->run, FATA_UNSUPPORTED, "the tag '%.*s' is not supported",
                   JINJA_SHOW(t->value));
    }
    return NULL;
}

static jinja_node *parse_statement(jinja_parser *p) {
    if (jinja_accept(p, "{%")) {
        return parse_tag(p);
    }
    if (jinja_peek(p)->kind == JINJA_TOKEN_END) {
        return NULL;
    }
    jinja_node *n = jinja_node_new(p, JINJA_NODE_PRINT);
    if (jinja_peek(p)->kind == JINJA_TOKEN_TEXT) {
        n->right = jinja_node_new(p, JINJA_NODE_LITERAL);
        n->right->value = jinja_peek(p)->value;
        p->next++;
    } else {
        jinja_expect(p, "{{");
        n->right = jinja_parse_tuple(p, true);
        jinja_expect(p, "}}");
    }
    return n;
}

static jinja_node *parse_statements(jinja_parser *p) {
    jinja_node *first = NULL;
    jinja_node **tail = &first;
    while ((*tail = parse_statement(p))) {
        tail = &(*tail)->next;
    }
    return first;
}

const jinja_node *jinja_parse(jinja_run *run, jinja_value source) {
    jinja_parser p = {.run = run, .next = jinja_lex(run, source)};
    const jinja_node *body = parse_statements(&p);
    if (jinja_peek(&p)->kind != JINJA_TOKEN_END) {
        jinja_unexpected(&p, "a statement");
    }
    return body;
}
