/* The rules of an array. */
#include <inttypes.h>

#include "base/util.h"
#include "grammar/schema/node.h"

/* Unique items out of a few may come in any order. Out of more, they come in the schema's. */
enum { MAX_UNORDERED = 8, MAX_LISTED_INTEGERS = 1024, MIN_HASHED_INTEGERS = 1000000000 };

typedef LIST(rule_id) rule_list;

static node_list item_schemas(schema_session *s, node_list plain, int index) {
    node_list schemas = {0};
    for (int i = 0; i < plain.count; i++) {
        LIST_PUSH(&s->arena, schemas, node_item(plain.at[i], index));
    }
    return nodes_flatten(s, schemas);
}

static rule_id item_rule(schema_session *s, node_list plain, int index) {
    return schema_goal(s, item_schemas(s, plain, index));
}

/* Matches the items that follow the first `done`. */
static rule_id later_items(schema_session *s, rule_id item, count_range count, int32_t done) {
    return rules_repeat(s->rules, rules_pair(s->rules, s->comma, item), MAX(count.min - done, 0),
                        count.max == UNBOUNDED ? UNBOUNDED : count.max - done);
}

static int longest_prefix(node_list plain) {
    int prefix = 0;
    for (int i = 0; i < plain.count; i++) {
        prefix = MAX(prefix, plain.at[i]->prefix.count);
    }
    return prefix;
}

/* This and the next three functions match one item or more. */
static rule_id any_items(schema_session *s, node_list plain, count_range count) {
    int prefix = MIN(MAX(longest_prefix(plain), 1), count.max);
    rule_id rest =
        later_items(s, prefix < count.max ? item_rule(s, plain, prefix) : NEVER, count, prefix);
    for (int i = prefix - 1; i > 0; i--) {
        rest = CHAIN(s->rules, s->comma, item_rule(s, plain, i), rest);
        rest = i < count.min ? rest : optional(s, rest);
    }
    return rules_pair(s->rules, item_rule(s, plain, 0), rest);
}

/* What follows `done` items, given the rule of one or more further ones. */
static rule_id after_items(schema_session *s, rule_id more, count_range count, int done) {
    more = done < count.max ? rules_pair(s->rules, s->comma, more) : NEVER;
    return done < count.min ? more : optional(s, more);
}

static rule_id unordered_items(schema_session *s, rule_list values, count_range count) {
    rule_id more[1U << MAX_UNORDERED]; /* By the set of those that have come. */
    more[0] = NEVER;
    for (unsigned used = 1U << values.count; used-- > 0;) {
        more[used] = NEVER;
        for (int i = 0; i < values.count; i++) {
            unsigned next = used | 1U << i;
            if (next != used) {
                rule_id rest = after_items(s, more[next], count, __builtin_popcount(next));
                more[used] =
                    rules_either(s->rules, more[used], rules_pair(s->rules, values.at[i], rest));
            }
        }
    }
    return more[0];
}

static rule_id ordered_items(schema_session *s, rule_list values, count_range count) {
    int last = MIN(count.max < values.count ? count.max : count.min, values.count);
    rule_id *more = ARENA_NEW(&s->arena, rule_id, last + 1); /* By the number that have come. */
    for (int done = 0; done <= last; done++) {
        more[done] = NEVER;
    }
    for (int i = values.count - 1; i >= 0 && schema_spend(s, last); i--) {
        for (int done = 0; done <= last; done++) {
            int next = MIN(done + 1, last);
            rule_id rest = after_items(s, more[next], count, next);
            more[done] =
                rules_either(s->rules, more[done], rules_pair(s->rules, values.at[i], rest));
        }
    }
    return more[0];
}

static rule_id listed_items(schema_session *s, rule_list values, count_range count) {
    return (values.count <= MAX_UNORDERED ? unordered_items : ordered_items)(s, values, count);
}

/* The distinct values of an enum that fit the nodes. */
static rule_list list_constants(schema_session *s, node_list item, const node *lister) {
    rule_list values = {0};
    for (int i = 0; i < lister->values.count && schema_spend(s, i); i++) {
        rule_id value = fitting_constant(s, item, lister, lister->values.at[i]);
        for (int j = 0; j < i && value != NEVER; j++) {
            value = values_equal(lister->values.at[i], lister->values.at[j]) ? NEVER : value;
        }
        if (value != NEVER) {
            LIST_PUSH(&s->arena, values, value);
        }
    }
    return values;
}

static rule_list list_integers(schema_session *s, number_range range) {
    rule_list values = {0};
    for (wide_int n = range.min / range.step * range.step; n <= range.max; n += range.step) {
        if (n >= range.min && n / NUMBER_ONE == (int64_t)(n / NUMBER_ONE)) {
            rule_id value =
                text_rule(s, arena_printf(&s->arena, "%" PRId64, (int64_t)(n / NUMBER_ONE)));
            LIST_PUSH(&s->arena, values, value);
        }
    }
    return values;
}

/* The automaton remembers these items as they come. Each can go on where it would repeat another.
 */
static rule_id remembered_items(schema_session *s, rule_id start, rule_id item, count_range count) {
    rule_id rest = later_items(s, rules_pair(s->rules, start, item), count, 1);
    return CHAIN(s->rules, start, item, rest);
}

static rule_id unique_string(schema_session *s, node_list item) {
    rule_id id = plain_string(s, item);
    const string_form *form = s->rules->at[id].data;
    if (!form || !string_form_is_endless(form)) {
        return NEVER;
    }
    string_form hashed = *form;
    hashed.is_hashed = true;
    const void *copy = arena_copy(&s->rules->arena, &hashed, sizeof hashed);
    return rules_add(s->rules, (rule_node){RULE_STRING, .data = copy, .is_unique = true});
}

static rule_id unique_items(schema_session *s, node_list plain, const node *at, count_range count) {
    node_list item = item_schemas(s, plain, 0);
    bool is_tuple = longest_prefix(plain) > 0;
    int types = is_tuple ? 0 : nodes_types(item);
    for (int i = 0; i < item.count && !is_tuple; i++) {
        if (item.at[i]->has_values) {
            return listed_items(s, list_constants(s, item, item.at[i]), count);
        }
        types = item.at[i]->is_plain ? types : 0;
    }
    number_range range = plain_range(item, true);
    wide_int integers = (range.max - range.min) / range.step;
    if (types == TYPE_INTEGER && integers < MAX_LISTED_INTEGERS) {
        return listed_items(s, list_integers(s, range), count);
    }
    if (types == TYPE_INTEGER && integers >= MIN_HASHED_INTEGERS) {
        rule_node number = {RULE_NUMBER, .is_unique = true};
        return remembered_items(s, EMPTY, rules_add_copy(s->rules, number, &range, sizeof range),
                                count);
    }
    rule_id string = types == TYPE_STRING ? unique_string(s, item) : NEVER;
    if (string == NEVER) {
        schema_refuse(s, FATA_UNSUPPORTED, at,
                      ".uniqueItems is supported only for items that are of an enum, integers, or "
                      "strings of unbounded length");
    }
    return remembered_items(s, s->quote, string, count);
}

rule_id array_rule(schema_session *s, node_list plain) {
    count_range count = {0, UNBOUNDED};
    const node *unique = NULL;
    for (int i = 0; i < plain.count; i++) {
        count = count_range_meet(count, plain.at[i]->item_count);
        unique = plain.at[i]->is_unique ? plain.at[i] : unique;
    }
    rule_id items = count.max < MAX(count.min, 1) ? NEVER
                    : unique && count.max > 1     ? unique_items(s, plain, unique, count)
                                                  : any_items(s, plain, count);
    rule_id inside = CHAIN(s->rules, s->gap, items, s->gap);
    return CHAIN(s->rules, text_rule(s, "["), count.min ? inside : optional(s, inside),
                 text_rule(s, "]"));
}
