#include "grammar/masks.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* Most masks allow few tokens, so they keep only their words that are not 0. */
struct stored_mask {
    int32_t count;
    const int32_t *places; /* Of the words, or NULL if they are all there. */
    const uint32_t *words;
};

typedef struct {
    automaton *automaton;
    const vocabulary *vocabulary;
    uint32_t *mask;
    arena scratch;
} walker;

static void allow_node(const walker *w, const trie_node *node) {
    for (int32_t token = node->token; token != NO_TOKEN_ID; token = w->vocabulary->twins[token]) {
        mask_allow(w->mask, token);
    }
}

/* Allows the tokens below a node that a state takes. */
static void walk_state(const walker *w, const trie_node *trie, const trie_node *node,
                       set_id state) {
    const set_notes *notes = automaton_prepare(w->automaton, state);
    const trie_node *child = trie + node->first_child;
    w->automaton->budget -= node->child_count;
    for (const trie_node *end = child + node->child_count; child < end; child++) {
        if (!byte_set_has(&notes->may_come, child->byte)) {
            continue;
        }
        set_id next = automaton_step(w->automaton, state, child->byte);
        if (next != DEAD) {
            allow_node(w, child);
        }
        if (next != DEAD && child->child_count) {
            walk_state(w, trie, child, next);
        }
    }
}

/* The same for one cursor. Until its rule ends it makes no states, of which a string or a number
 * would need one for nearly every token. */
static void walk_cursor(const walker *w, const trie_node *trie, const trie_node *node,
                        const cursor *from) {
    const rule_node *r = &w->automaton->rules->at[from->rule];
    const trie_node *child = trie + node->first_child;
    if ((w->automaton->budget -= node->child_count) < 0) {
        return;
    }
    for (const trie_node *end = child + node->child_count; child < end; child++) {
        cursor c = *from;
        int outcome = rule_step(r, &c, child->byte);
        set_id after = outcome & ENDS ? automaton_after(w->automaton, &c) : DEAD;
        if ((outcome & GOES_ON) || after != DEAD) {
            allow_node(w, child);
        }
        if ((outcome & GOES_ON) && child->child_count) {
            walk_cursor(w, trie, child, &c);
        }
        if (after != DEAD && child->child_count) {
            walk_state(w, trie, child, after);
        }
    }
}

enum { SOME_OF_THEM = -1 };

/* Lists the classes that an alphabet touches, and returns their number. */
static int list_classes(walker *w, const dfa *d, const token_group *group, int32_t *classes) {
    bool *is_listed = ARENA_NEW(&w->scratch, bool, d->class_count);
    int count = 0;
    for (int32_t run = 0; run < d->run_count; run++) {
        int32_t last = run + 1 < d->run_count ? d->run_starts[run + 1] - 1 : LAST_CHARACTER;
        int32_t class = d->run_classes[run];
        for (int i = 0; i < group->range_count && !is_listed[class]; i++) {
            if (group->alphabet[i].first <= last && group->alphabet[i].last >= d->run_starts[run]) {
                is_listed[class] = true;
                classes[count++] = class;
            }
        }
    }
    return count;
}

/* If a string takes all texts in a group's alphabet up to some length, and no longer one, returns
 * that length. Otherwise returns SOME_OF_THEM. It follows the set of states at each length. */
static int32_t find_reach(walker *w, const string_form *f, const cursor *c,
                          const token_group *group, int32_t longest) {
    const dfa *d = f->dfa;
    if (!d) {
        return MIN(f->max - c->count, longest);
    }
    int32_t *classes = ARENA_NEW(&w->scratch, int32_t, d->class_count);
    int class_count = list_classes(w, d, group, classes);
    uint8_t *seen_at = xcalloc((size_t)d->state_count, 1); /* The latest length of each state. */
    LIST(int32_t) states = {0};
    LIST_PUSH(&w->scratch, states, c->state);
    int32_t reach = 0;
    for (int first = 0; reach < longest; reach++) {
        int end = states.count;
        int alive = 0;
        for (int i = 0; i < (end - first) * class_count; i++) {
            int32_t from = states.at[first + i / class_count];
            int32_t to = d->next[from * d->class_count + classes[i % class_count]];
            if (seen_at[to] != reach + 1) {
                seen_at[to] = (uint8_t)(reach + 1);
                alive += string_is_alive(f, to, c->count + reach + 1);
                LIST_PUSH(&w->scratch, states, to);
            }
        }
        w->automaton->budget -= (int64_t)(end - first) * class_count;
        if (alive < states.count - end) {
            reach = alive ? SOME_OF_THEM : reach;
            break;
        }
        first = end;
    }
    free(seen_at);
    return reach;
}

/* Allows the tokens of `among` that are plain and have up to `length` characters. */
static void allow_short(const walker *w, const uint32_t *among, int32_t length) {
    const vocabulary *v = w->vocabulary;
    const uint32_t *restrict short_ones = v->up_to + (size_t)length * (size_t)v->words;
    const uint32_t *restrict members = among ? among : short_ones;
    uint32_t *restrict mask = w->mask;
    for (int32_t i = 0, end = length > 0 ? v->words : 0; i < end; i++) {
        mask[i] |= members[i] & short_ones[i];
    }
}

static void allow_in_string(walker *w, const string_form *f, const cursor *c) {
    const vocabulary *v = w->vocabulary;
    walk_cursor(w, v->others, v->others, c);
    int32_t reach = c->spelling ? SOME_OF_THEM
                                : find_reach(w, f, c, &v->groups[GROUPS - 1], MAX_PLAIN_CHARACTERS);
    if (reach != SOME_OF_THEM) {
        allow_short(w, NULL, reach);
        return;
    }
    for (const token_group *group = v->groups; group < v->groups + GROUPS; group++) {
        reach = c->spelling ? SOME_OF_THEM : find_reach(w, f, c, group, group->longest);
        if (reach == SOME_OF_THEM) {
            walk_cursor(w, group->trie, group->trie, c);
        } else {
            allow_short(w, group->mask, reach);
        }
    }
}

/* A token that lacks the marker's last byte cannot end free text, and so fits. */
static void allow_in_text(const walker *w, const rule_node *r, const cursor *c) {
    const vocabulary *v = w->vocabulary;
    unsigned char last = r->length ? ((const unsigned char *)r->data)[r->length - 1] : 0;
    walk_cursor(w, v->others, v->others, c);
    for (const token_group *group = v->groups; group < v->groups + GROUPS; group++) {
        if (last > LAST_ASCII || charset_has(group->alphabet, group->range_count, last)) {
            walk_cursor(w, group->trie, group->trie, c);
        } else {
            allow_short(w, group->mask, MAX_PLAIN_CHARACTERS);
        }
    }
}

static void compute(walker *w, set_id state) {
    const vocabulary *v = w->vocabulary;
    int count;
    const cursor *cursors = automaton_cursors(w->automaton, state, &count);
    cursor *rest = ARENA_NEW(&w->scratch, cursor, count);
    int rest_count = 0;
    for (const cursor *c = cursors; c < cursors + count && w->automaton->budget >= 0; c++) {
        const rule_node *r = &w->automaton->rules->at[c->rule];
        if (r->type == RULE_STRING) {
            allow_in_string(w, r->data, c);
        } else if (r->type == RULE_UNTIL) {
            allow_in_text(w, r, c);
        } else if (r->type == RULE_NUMBER) {
            walk_cursor(w, v->all, v->all, c);
        } else {
            rest[rest_count++] = *c;
        }
    }
    walk_state(w, v->all, v->all, automaton_set(w->automaton, rest, rest_count));
}

static const struct stored_mask *store(automaton *a, const uint32_t *mask, int32_t words) {
    struct stored_mask *stored = ARENA_NEW(&a->arena, struct stored_mask, 1);
    int32_t used = 0;
    for (int32_t i = 0; i < words; i++) {
        used += mask[i] != 0;
    }
    a->note_bytes += (size_t)MIN(words, 2 * used) * sizeof *mask;
    if (2 * used >= words) {
        stored->count = words;
        stored->words = arena_copy(&a->arena, mask, (size_t)words * sizeof *mask);
        return stored;
    }
    int32_t *places = ARENA_NEW(&a->arena, int32_t, used);
    uint32_t *kept = ARENA_NEW(&a->arena, uint32_t, used);
    for (int32_t i = 0; stored->count < used; i++) {
        places[stored->count] = i;
        kept[stored->count] = mask[i];
        stored->count += mask[i] != 0;
    }
    stored->places = places;
    stored->words = kept;
    return stored;
}

/* Returns a state with the same mask. Far from its bounds, a string's length decides nothing. */
static set_id forget_lengths(walker *w, set_id state) {
    int count;
    const cursor *given = automaton_cursors(w->automaton, state, &count);
    cursor *cursors = NULL;
    for (int i = 0; i < count; i++) {
        const rule_node *r = &w->automaton->rules->at[given[i].rule];
        const string_form *f = r->type == RULE_STRING ? r->data : NULL;
        if (f && given[i].count > f->min &&
            f->max - given[i].count > w->vocabulary->longest_bytes + f->slack) {
            cursors =
                cursors ? cursors : arena_copy(&w->scratch, given, (size_t)count * sizeof *given);
            cursors[i].count = f->min;
        }
    }
    return cursors ? automaton_set(w->automaton, cursors, count) : state;
}

static const struct stored_mask *find_mask(automaton *a, const vocabulary *v, set_id state) {
    walker w = {a, .vocabulary = v};
    state = forget_lengths(&w, state);
    set_notes *notes = automaton_notes(a, state);
    if (!notes->mask) {
        w.mask = ARENA_NEW(&w.scratch, uint32_t, v->words);
        compute(&w, state);
        notes->mask = a->budget < 0 ? NULL : store(a, w.mask, v->words);
    }
    arena_free(&w.scratch);
    return notes->mask;
}

bool masks_fill(automaton *a, const vocabulary *v, set_id state, uint32_t *allowed, int32_t size) {
    const struct stored_mask *stored = find_mask(a, v, state);
    if (!stored) {
        return false;
    }
    /* A tokenizer may have more ids than its model, or fewer. */
    int32_t words = (int32_t)ceil_div(size, 32);
    if (!stored->places) {
        memcpy(allowed, stored->words, (size_t)MIN(words, stored->count) * sizeof *allowed);
    }
    for (int32_t i = 0; stored->places && i < stored->count && stored->places[i] < words; i++) {
        allowed[stored->places[i]] = stored->words[i];
    }
    allowed[words - 1] &= ~0U >> (32 * words - size);
    int count;
    const cursor *cursors = automaton_cursors(a, state, &count);
    for (int i = 0; i < count; i++) {
        int32_t marker = rule_marker(&a->rules->at[cursors[i].rule]);
        if (marker >= 0 && marker < size) {
            mask_allow(allowed, marker);
        }
    }
    int32_t first = 0;
    while (first < words && !allowed[first]) {
        first++;
    }
    return first < words;
}
