#include "grammar/rules.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

static rule_id append(rule_set *g, rule_node node) {
    if (g->count == MAX_RULES) {
        g->is_full = true;
        return NEVER;
    }
    if (g->count == g->capacity) {
        g->capacity = MAX(2 * g->capacity, 64);
        g->at = xrealloc(g->at, (size_t)g->capacity * sizeof *g->at);
    }
    g->at[g->count] = node;
    return g->count++;
}

void rules_open(rule_set *g) {
    *g = (rule_set){0};
    append(g, (rule_node){.type = RULE_EMPTY});
    append(g, (rule_node){.type = RULE_NEVER});
    append(g, (rule_node){.type = RULE_FINISH});
}

void rules_close(rule_set *g) {
    free(g->at);
    arena_free(&g->arena);
    interner_free(&g->texts);
    interner_free(&g->known);
}

rule_id rules_add(rule_set *g, rule_node node) {
    if (g->is_full) {
        return NEVER;
    }
    int32_t id = intern(&g->known, &node, offsetof(rule_node, is_unique) + sizeof node.is_unique);
    interned *known = &g->known.entries[id];
    if (!known->number) {
        known->number = append(g, node);
    }
    return known->number;
}

rule_id rules_add_copy(rule_set *g, rule_node node, const void *bytes, size_t size) {
    if (g->is_full) {
        return NEVER;
    }
    int32_t id = intern(&g->texts, bytes, size);
    node.data = size ? g->texts.entries[id].bytes : NULL;
    node.length = (int32_t)size;
    return rules_add(g, node);
}

rule_id rules_literal(rule_set *g, const char *text, size_t length) {
    return length ? rules_add_copy(g, (rule_node){.type = RULE_LITERAL}, text, length) : EMPTY;
}

rule_id rules_bytes(rule_set *g, const char *bytes, size_t count, bool is_negated) {
    byte_set set = {0};
    bool is_empty = true;
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        if ((count && memchr(bytes, byte, count)) != is_negated) {
            byte_set_add(&set, (unsigned char)byte);
            is_empty = false;
        }
    }
    return is_empty ? NEVER : rules_add_copy(g, (rule_node){.type = RULE_BYTE}, &set, sizeof set);
}

rule_id rules_pair(rule_set *g, rule_id first, rule_id second) {
    if (first == NEVER || second == NEVER) {
        return NEVER;
    }
    return first == EMPTY    ? second
           : second == EMPTY ? first
                             : rules_add(g, (rule_node){RULE_PAIR, first, .second = second});
}

rule_id rules_either(rule_set *g, rule_id first, rule_id second) {
    return first == NEVER || first == second ? second
           : second == NEVER                 ? first
                             : rules_add(g, (rule_node){RULE_EITHER, first, .second = second});
}

rule_id rules_repeat(rule_set *g, rule_id body, int32_t min, int32_t max) {
    if (min > max || max == 0) {
        return min > max ? NEVER : EMPTY;
    }
    return rules_add(g, (rule_node){RULE_REPEAT, body, .min = min, .max = max});
}

rule_id rules_chain(rule_set *g, const rule_id *parts, size_t count) {
    rule_id rest = EMPTY;
    for (size_t i = count; i-- > 0;) {
        rest = rules_pair(g, parts[i], rest);
    }
    return rest;
}

static int compare_literals(const void *a, const void *b, void *rules) {
    const rule_node *x = (rule_node *)rules + *(const rule_id *)a;
    const rule_node *y = (rule_node *)rules + *(const rule_id *)b;
    int order = memcmp(x->data, y->data, (size_t)MIN(x->length, y->length));
    return order ? order : x->length - y->length;
}

/* Returns -1 past the end. */
static int byte_at(const rule_set *g, rule_id literal, int32_t at) {
    const rule_node *r = &g->at[literal];
    return at < r->length ? ((const unsigned char *)r->data)[at] : -1;
}

/* Matches what follows the first `done` bytes, which the sorted literals share. */
static rule_id literal_tree(rule_set *g, const rule_id *sorted, int count, int32_t done) {
    int32_t shared = done;
    while (byte_at(g, sorted[0], shared) >= 0 &&
           byte_at(g, sorted[0], shared) == byte_at(g, sorted[count - 1], shared)) {
        shared++;
    }
    rule_id choices = NEVER;
    for (int first = 0, end = 0; first < count && !g->is_full; first = end) {
        int byte = byte_at(g, sorted[first], shared);
        while (end < count && byte_at(g, sorted[end], shared) == byte) {
            end++;
        }
        choices = rules_either(
            g, choices, byte < 0 ? EMPTY : literal_tree(g, sorted + first, end - first, shared));
    }
    const char *text = g->at[sorted[0]].data;
    return rules_pair(g, rules_literal(g, text + done, (size_t)(shared - done)), choices);
}

rule_id rules_any_literal(rule_set *g, rule_id *literals, int count) {
    qsort_r(literals, (size_t)count, sizeof *literals, compare_literals, g->at);
    return count ? literal_tree(g, literals, count, 0) : NEVER;
}

rule_id rules_declare(rule_set *g) {
    return append(g, (rule_node){RULE_PAIR, NEVER, .second = EMPTY});
}

void rules_define(rule_set *g, rule_id declared, rule_id body) {
    if (declared != NEVER) {
        g->at[declared].first = body;
    }
}

static bool is_composite(const rule_node *r) {
    return r->type >= RULE_PAIR && r->type <= RULE_REPEAT;
}

/* Updates whether a rule can match the empty text, and any text. Returns whether either changed. */
static bool update(const rule_set *g, rule_node *r) {
    const rule_node *a = &g->at[r->first];
    const rule_node *b = &g->at[r->second];
    bool is_nullable = r->type == RULE_EMPTY;
    bool is_productive = r->type != RULE_NEVER;
    if (r->type == RULE_PAIR) {
        is_nullable = a->is_nullable && b->is_nullable;
        is_productive = a->is_productive && b->is_productive;
    } else if (r->type == RULE_EITHER) {
        is_nullable = a->is_nullable || b->is_nullable;
        is_productive = a->is_productive || b->is_productive;
    } else if (r->type == RULE_REPEAT) {
        is_nullable = a->is_nullable || r->min == 0;
        is_productive = a->is_productive || r->min == 0;
    }
    bool changes = is_nullable != r->is_nullable || is_productive != r->is_productive;
    r->is_nullable = is_nullable;
    r->is_productive = is_productive;
    return changes;
}

/* Finds the least fixed point of `update`. A rule changes at most twice. */
static void propagate(rule_set *g) {
    size_t count = (size_t)g->count;
    /* The uses of each rule are chained. Those by the rule `user` are 2 * user and the next. */
    int32_t *latest = xcalloc(count, sizeof *latest);
    int32_t *earlier = xcalloc(2 * count, sizeof *earlier);
    rule_id *changed = xcalloc(2 * count, sizeof *changed);
    int end = 0;
    for (int32_t use = 0; use < 2 * g->count; use++) {
        rule_node *user = &g->at[use / 2];
        rule_id used = use % 2 ? user->second : user->first;
        if (is_composite(user)) {
            earlier[use] = latest[used];
            latest[used] = use;
        }
        if (update(g, user)) {
            changed[end++] = use / 2;
        }
    }
    while (end > 0) {
        for (int32_t use = latest[changed[--end]]; use; use = earlier[use]) {
            if (update(g, &g->at[use / 2])) {
                changed[end++] = use / 2;
            }
        }
    }
    free(latest);
    free(earlier);
    free(changed);
}

/* Lists the rules that a rule may begin with, and returns their number. */
static int list_starts(const rule_set *g, const rule_node *r, rule_id starts[2]) {
    starts[0] = r->first;
    starts[1] = r->second;
    bool has_second =
        r->type == RULE_EITHER || (r->type == RULE_PAIR && g->at[r->first].is_nullable);
    return is_composite(r) + has_second;
}

/* Sorts the rules topologically. Returns false if they have a cycle. */
static bool assign_ranks(rule_set *g) {
    int32_t *users = xcalloc((size_t)g->count, sizeof *users);
    rule_id *order = xcalloc((size_t)g->count, sizeof *order);
    rule_id starts[2];
    for (rule_id id = 0; id < g->count; id++) {
        for (int i = list_starts(g, &g->at[id], starts); i-- > 0;) {
            users[starts[i]]++;
        }
    }
    int32_t end = 0;
    for (rule_id id = 0; id < g->count; id++) {
        if (users[id] == 0) {
            order[end++] = id;
        }
    }
    for (int32_t rank = 0; rank < end; rank++) {
        g->at[order[rank]].rank = rank;
        for (int i = list_starts(g, &g->at[order[rank]], starts); i-- > 0;) {
            if (--users[starts[i]] == 0) {
                order[end++] = starts[i];
            }
        }
    }
    free(users);
    free(order);
    return end == g->count;
}

bool rules_finish(rule_set *g) {
    interner_free(&g->known);
    propagate(g);
    return assign_ranks(g);
}

/* Keeps the longest start of the marker that the text so far ends with. */
static int until_step(const rule_node *r, cursor *c, unsigned char byte) {
    const unsigned char *marker = r->data;
    if (r->length == 0) {
        return GOES_ON;
    }
    int32_t kept = c->count;
    while (kept >= 0 &&
           (marker[kept] != byte || memcmp(marker, marker + c->count - kept, (size_t)kept) != 0)) {
        kept--;
    }
    c->count = kept + 1;
    return c->count == r->length ? ENDS : GOES_ON;
}

int rule_step(const rule_node *r, cursor *c, unsigned char byte) {
    switch (r->type) {
    case RULE_LITERAL:
        if (((const unsigned char *)r->data)[c->count++] != byte) {
            return 0;
        }
        return c->count == r->length ? ENDS : GOES_ON;
    case RULE_BYTE:
        return byte_set_has(r->data, byte) ? ENDS : 0;
    case RULE_STRING:
        return string_step(r->data, c, byte);
    case RULE_NUMBER:
        return number_step(r->data, c, byte);
    case RULE_UNTIL:
        return until_step(r, c, byte);
    default:
        return 0;
    }
}
