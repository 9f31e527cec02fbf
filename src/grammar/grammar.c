#include "grammar/grammar.h"

rule grammar_add(grammar *g, rule_info info) {
    if (grammar_is_full(g)) {
        return NOTHING;
    }
    g->rules = grow(g->rules, g->count + 1, &g->capacity, sizeof *g->rules);
    if (g->count == 0) {
        g->rules[g->count++] = (rule_info){RULE_NOTHING};
    }
    if (info.text.at) {
        info.text.at = memcpy(NEW(char, info.text.length), info.text.at, info.text.length);
    }
    g->rules[g->count] = info;
    return g->count++;
}

bool grammar_is_full(const grammar *g) {
    return g->count >= MAX_RULES;
}

void grammar_free(grammar *g) {
    for (int i = 0; i < g->count; i++) {
        free((void *)g->rules[i].text.at);
    }
    free(g->rules);
}

rule grammar_literal(grammar *g, const char *text) {
    return grammar_add(g, (rule_info){RULE_LITERAL, .text = slice_of(text)});
}

rule grammar_one_of(grammar *g, const char *bytes) {
    return grammar_add(g, (rule_info){RULE_ONE_OF, .text = slice_of(bytes)});
}

rule grammar_either(grammar *g, rule first, rule second) {
    return grammar_add(g, (rule_info){RULE_EITHER, .first = first, .second = second});
}

rule grammar_also(grammar *g, rule choices, rule another) {
    /* A matcher recurses into the first, and loops over the second. */
    return choices ? grammar_either(g, another, choices) : another;
}

rule grammar_repeat(grammar *g, rule body, int32_t least, int32_t most) {
    return grammar_add(g, (rule_info){RULE_REPEAT, .first = body, .least = least, .most = most});
}

rule grammar_sequence(grammar *g, const rule *parts, size_t count) {
    rule rest = NOTHING;
    for (size_t i = count; i-- > 0;) {
        if (parts[i] && rest) {
            rest = grammar_add(g, (rule_info){RULE_PAIR, .first = parts[i], .second = rest});
        } else if (parts[i]) {
            rest = parts[i];
        }
    }
    return rest;
}

static rule digit_between(grammar *g, int64_t least, int64_t most) {
    static const char digits[] = "0123456789";
    slice text = {digits + least, (size_t)(most - least + 1)};
    return grammar_add(g, (rule_info){RULE_ONE_OF, .text = text});
}

/* With `count` digits, leading zeros included. `unit` is the first one's. */
static rule digits_between(grammar *g, int64_t least, int64_t most, int64_t unit, int count) {
    int64_t low = least / unit;
    int64_t high = most / unit;
    if (least % unit == 0 && most % unit == unit - 1) {
        rule rest = grammar_repeat(g, digit_between(g, 0, 9), count - 1, count - 1);
        return SEQUENCE(g, digit_between(g, low, high), rest);
    }
    if (low == high) {
        rule rest = digits_between(g, least % unit, most % unit, unit / 10, count - 1);
        return SEQUENCE(g, digit_between(g, low, low), rest);
    }
    int64_t cut = least % unit ? (low + 1) * unit : high * unit;
    rule below = digits_between(g, least, cut - 1, unit, count);
    return grammar_either(g, below, digits_between(g, cut, most, unit, count));
}

static rule naturals(grammar *g, int64_t least, int64_t most) {
    rule choices = NOTHING;
    int count = 1;
    for (int64_t unit = 1; least <= most; unit *= 10, count++) {
        int64_t last = most < 10 * unit ? most : 10 * unit - 1;
        if (least <= last) {
            choices = grammar_also(g, choices, digits_between(g, least, last, unit, count));
            least = last + 1;
        }
    }
    return choices;
}

rule grammar_integers(grammar *g, int64_t least, int64_t most) {
    rule positive = naturals(g, least > 0 ? least : 0, most);
    rule negative = naturals(g, most < 0 ? -most : 1, -least);
    return negative ? grammar_also(g, positive, SEQUENCE(g, grammar_literal(g, "-"), negative))
                    : positive;
}

rule grammar_declare(grammar *g) {
    return grammar_add(g, (rule_info){RULE_PAIR, .first = NOTHING, .second = NOTHING});
}

void grammar_define(grammar *g, rule declared, rule body) {
    if (declared) {
        g->rules[declared].first = body;
    }
}

typedef enum { UNSEEN, CIRCULAR, MAY_BE_EMPTY, TAKES_A_BYTE } opening;

/* A rule counts as circular while it is being looked at. */
static opening find_opening(const grammar *g, rule id, opening *seen) {
    if (seen[id] != UNSEEN) {
        return seen[id];
    }
    seen[id] = CIRCULAR;
    const rule_info *r = &g->rules[id];
    opening found = r->kind == RULE_NOTHING ? MAY_BE_EMPTY : TAKES_A_BYTE;
    if (r->kind == RULE_PAIR || r->kind == RULE_EITHER || r->kind == RULE_REPEAT) {
        found = find_opening(g, r->first, seen);
    }
    if (r->kind == RULE_PAIR && found == MAY_BE_EMPTY) {
        found = find_opening(g, r->second, seen);
    } else if (r->kind == RULE_EITHER || (r->kind == RULE_REPEAT && r->least == 0)) {
        opening other = find_opening(g, r->second, seen);
        found = other < found ? other : found;
    }
    return seen[id] = found;
}

bool grammar_is_circular(const grammar *g) {
    opening *seen = NEW(opening, g->count);
    bool circular = false;
    for (rule id = 0; id < g->count && !circular; id++) {
        circular = find_opening(g, id, seen) == CIRCULAR;
    }
    free(seen);
    return circular;
}
