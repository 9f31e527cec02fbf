#include "grammar/grammar.h"

#include "app/memory.h"

rule rules_add(grammar *g, rule_info info) {
    if (rules_is_full(g)) {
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

bool rules_is_full(const grammar *g) {
    return g->count >= MAX_RULES;
}

void rules_free(grammar *g) {
    for (int i = 0; i < g->count; i++) {
        free((void *)g->rules[i].text.at);
    }
    free(g->rules);
}

rule rules_literal(grammar *g, const char *text) {
    return rules_add(g, (rule_info){RULE_LITERAL, .text = strview_of(text)});
}

rule rules_one_of(grammar *g, const char *bytes) {
    return rules_add(g, (rule_info){RULE_ONE_OF, .text = strview_of(bytes)});
}

rule rules_either(grammar *g, rule first, rule second) {
    return rules_add(g, (rule_info){RULE_EITHER, .first = first, .second = second});
}

rule rules_add_choice(grammar *g, rule choices, rule another) {
    /* A matcher recurses into `first` but loops over `second`, so the long list goes second. */
    return choices ? rules_either(g, another, choices) : another;
}

rule rules_repeat(grammar *g, rule body, int32_t min, int32_t max) {
    return rules_add(g, (rule_info){RULE_REPEAT, .first = body, .min = min, .max = max});
}

rule rules_sequence(grammar *g, const rule *parts, size_t count) {
    rule rest = NOTHING;
    for (size_t i = count; i-- > 0;) {
        if (parts[i] && rest) {
            rest = rules_add(g, (rule_info){RULE_PAIR, .first = parts[i], .second = rest});
        } else if (parts[i]) {
            rest = parts[i];
        }
    }
    return rest;
}

static rule digit_between(grammar *g, int64_t min, int64_t max) {
    static const char digits[] = "0123456789";
    strview text = {digits + min, (size_t)(max - min + 1)};
    return rules_add(g, (rule_info){RULE_ONE_OF, .text = text});
}

/* Matches the numbers from `min` to `max` written with exactly `count` digits, leading zeros
 * included. `unit` is the place value of the first digit. The range is split until each part is a
 * pattern of digit classes: 17..42 becomes 1[7-9] | [2-3][0-9] | 4[0-2]. */
static rule digits_between(grammar *g, int64_t min, int64_t max, int64_t unit, int count) {
    int64_t low = min / unit;
    int64_t high = max / unit;
    if (min % unit == 0 && max % unit == unit - 1) {
        rule rest = rules_repeat(g, digit_between(g, 0, 9), count - 1, count - 1);
        return SEQUENCE(g, digit_between(g, low, high), rest);
    }
    if (low == high) {
        rule rest = digits_between(g, min % unit, max % unit, unit / 10, count - 1);
        return SEQUENCE(g, digit_between(g, low, low), rest);
    }
    int64_t cut = min % unit ? (low + 1) * unit : high * unit;
    rule below = digits_between(g, min, cut - 1, unit, count);
    return rules_either(g, below, digits_between(g, cut, max, unit, count));
}

static rule naturals(grammar *g, int64_t min, int64_t max) {
    rule choices = NOTHING;
    int count = 1;
    for (int64_t unit = 1; min <= max; unit *= 10, count++) {
        int64_t last = max < 10 * unit ? max : 10 * unit - 1;
        if (min <= last) {
            choices = rules_add_choice(g, choices, digits_between(g, min, last, unit, count));
            min = last + 1;
        }
    }
    return choices;
}

rule rules_integers(grammar *g, int64_t min, int64_t max) {
    rule positive = naturals(g, min > 0 ? min : 0, max);
    rule negative = naturals(g, max < 0 ? -max : 1, -min);
    return negative ? rules_add_choice(g, positive, SEQUENCE(g, rules_literal(g, "-"), negative))
                    : positive;
}

rule rules_declare(grammar *g) {
    return rules_add(g, (rule_info){RULE_PAIR, .first = NOTHING, .second = NOTHING});
}

void rules_define(grammar *g, rule declared, rule body) {
    if (declared) {
        g->rules[declared].first = body;
    }
}

typedef enum { UNSEEN, CIRCULAR, MAY_BE_EMPTY, TAKES_A_BYTE } rule_start;

/* Finds how a rule can start. A rule is marked CIRCULAR during its own visit, so that is the result
 * if the search comes back to it. */
static rule_start find_start(const grammar *g, rule id, rule_start *seen) {
    if (seen[id] != UNSEEN) {
        return seen[id];
    }
    seen[id] = CIRCULAR;
    const rule_info *r = &g->rules[id];
    rule_start found = r->kind == RULE_NOTHING ? MAY_BE_EMPTY : TAKES_A_BYTE;
    if (r->kind == RULE_PAIR || r->kind == RULE_EITHER || r->kind == RULE_REPEAT) {
        found = find_start(g, r->first, seen);
    }
    if (r->kind == RULE_PAIR && found == MAY_BE_EMPTY) {
        found = find_start(g, r->second, seen);
    } else if (r->kind == RULE_EITHER || (r->kind == RULE_REPEAT && r->min == 0)) {
        rule_start other = find_start(g, r->second, seen);
        found = other < found ? other : found;
    }
    return seen[id] = found;
}

bool rules_is_circular(const grammar *g) {
    rule_start *seen = NEW(rule_start, g->count);
    bool circular = false;
    for (rule id = 0; id < g->count && !circular; id++) {
        circular = find_start(g, id, seen) == CIRCULAR;
    }
    free(seen);
    return circular;
}
