#include "grammar/automaton.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

enum { CURSOR_COST = 16 };

automaton *automaton_new(const rule_set *rules) {
    automaton *a = xcalloc(1, sizeof *a);
    a->rules = rules;
    intern(&a->sets, "", 0);
    return a;
}

void automaton_free(automaton *a) {
    interner_free(&a->sets);
    arena_free(&a->arena);
    free(a);
}

size_t automaton_bytes(const automaton *a) {
    return a->sets.held_bytes + a->note_bytes;
}

const cursor *automaton_cursors(const automaton *a, set_id set, int *count) {
    *count = (int)(a->sets.entries[set].size / sizeof(cursor));
    return a->sets.entries[set].bytes;
}

set_notes *automaton_notes(automaton *a, set_id set) {
    if (!a->sets.entries[set].value) {
        a->sets.entries[set].value = ARENA_NEW(&a->arena, set_notes, 1);
        a->note_bytes += sizeof(set_notes);
    }
    return a->sets.entries[set].value;
}

static int compare_cursors(const void *a, const void *b) {
    return memcmp(a, b, sizeof(cursor));
}

set_id automaton_set(automaton *a, cursor *cursors, int count) {
    if ((a->budget -= (int64_t)CURSOR_COST * count) < 0 || count == 0) {
        return DEAD;
    }
    if (count > 1) {
        qsort(cursors, (size_t)count, sizeof *cursors, compare_cursors);
    }
    size_t kept = 1;
    for (int i = 1; i < count; i++) {
        if (compare_cursors(&cursors[i], &cursors[kept - 1]) != 0) {
            cursors[kept++] = cursors[i];
        }
    }
    return intern(&a->sets, cursors, kept * sizeof *cursors);
}

/* The heap holds the rules that are yet to be entered. A rule comes off it after all that begin
 * with it, so by then it knows every frame that may follow it. `state` holds its rank. */
static bool comes_before(const cursor *x, const cursor *y) {
    return x->state != y->state ? x->state < y->state : x->count < y->count;
}

static void schedule(automaton *a, rule_id id, int32_t count, set_id next) {
    const rule_node *r = &a->rules->at[id];
    if (id == EMPTY || !r->is_productive || (a->budget -= CURSOR_COST) < 0) {
        return;
    }
    cursor added = {id, count, r->rank, .next = next};
    LIST_PUSH(&a->arena, a->heap, added);
    int at = a->heap.count - 1;
    for (; at > 0 && comes_before(&added, &a->heap.at[(at - 1) / 2]); at = (at - 1) / 2) {
        a->heap.at[at] = a->heap.at[(at - 1) / 2];
    }
    a->heap.at[at] = added;
}

static cursor take_first(cursor_list *heap) {
    cursor first = heap->at[0];
    cursor last = heap->at[--heap->count];
    int at = 0;
    for (int child = 1; child < heap->count; at = child, child = 2 * at + 1) {
        child += child + 1 < heap->count && comes_before(&heap->at[child + 1], &heap->at[child]);
        if (!comes_before(&heap->at[child], &last)) {
            break;
        }
        heap->at[at] = heap->at[child];
    }
    heap->at[at] = last;
    return first;
}

static void add_frames(automaton *a, set_id frames) {
    int count;
    const cursor *from = automaton_cursors(a, frames, &count);
    for (int i = 0; i < count && (a->budget -= CURSOR_COST) >= 0; i++) {
        LIST_PUSH(&a->arena, a->united, from[i]);
    }
}

/* Takes all entries of the first rule off the heap, and unites what follows them. */
static cursor take_merged(automaton *a) {
    cursor first = take_first(&a->heap);
    a->united.count = 0;
    while (a->heap.count > 0 && !comes_before(&first, &a->heap.at[0])) {
        set_id other = take_first(&a->heap).next;
        add_frames(a, other == first.next ? DEAD : other);
    }
    if (a->united.count > 0) {
        add_frames(a, first.next);
        first.next = automaton_set(a, a->united.at, a->united.count);
    }
    first.state = 0;
    return first;
}

static set_id push_frame(automaton *a, rule_id id, int32_t count, set_id next) {
    return id == EMPTY ? next : automaton_set(a, &(cursor){id, count, .next = next}, 1);
}

/* Begins a rule, in all the ways in which it takes a byte. */
static void enter(automaton *a, cursor c) {
    const rule_node *r = &a->rules->at[c.rule];
    if (r->type == RULE_PAIR) {
        schedule(a, r->first, 0, push_frame(a, r->second, 0, c.next));
        schedule(a, a->rules->at[r->first].is_nullable ? r->second : EMPTY, 0, c.next);
    } else if (r->type == RULE_EITHER) {
        schedule(a, r->first, 0, c.next);
        schedule(a, r->second, 0, c.next);
    } else if (r->type == RULE_REPEAT) {
        /* Without an upper bound the count stops, so that states repeat. */
        int32_t count = c.count + (r->max != UNBOUNDED || c.count < r->min);
        schedule(a, c.count < r->max ? r->first : EMPTY, 0, push_frame(a, c.rule, count, c.next));
    } else {
        LIST_PUSH(&a->arena, a->reached, c);
    }
}

/* Resumes the sets of frames in `resuming`, and returns the state that has the new cursors and
 * those in `reached`. */
static set_id settle(automaton *a) {
    a->visit++;
    while (a->resuming.count > 0) {
        set_id frames = a->resuming.at[--a->resuming.count];
        set_notes *notes = automaton_notes(a, frames);
        int count;
        const cursor *f = automaton_cursors(a, notes->visit == a->visit ? DEAD : frames, &count);
        notes->visit = a->visit;
        for (; count-- > 0; f++) {
            const rule_node *r = &a->rules->at[f->rule];
            schedule(a, f->rule, f->count, f->next);
            if (r->is_nullable || (r->type == RULE_REPEAT && f->count >= r->min)) {
                LIST_PUSH(&a->arena, a->resuming, f->next);
            }
        }
    }
    while (a->heap.count > 0) {
        enter(a, take_merged(a));
    }
    int count = a->reached.count;
    a->reached.count = 0;
    return automaton_set(a, a->reached.at, count);
}

static set_id resume(automaton *a, set_id frames) {
    set_notes *notes = automaton_notes(a, frames);
    if (!notes->resumed) {
        LIST_PUSH(&a->arena, a->resuming, frames);
        set_id state = settle(a);
        notes->resumed = a->budget < 0 ? 0 : state + 1;
    }
    return MAX(notes->resumed - 1, DEAD);
}

set_id automaton_start(automaton *a) {
    return resume(a, push_frame(a, a->rules->root, 0, push_frame(a, FINISH, 0, DEAD)));
}

/* Whether a chain of EMPTY frames holds this one's item. */
static bool has_seen(automaton *a, const cursor *item) {
    for (set_id chain = item->next; chain != DEAD && --a->budget >= 0;) {
        int count;
        const cursor *f = automaton_cursors(a, chain, &count);
        for (chain = DEAD; count-- > 0; f++) {
            if (f->rule == EMPTY && f->state == item->state && f->magnitude == item->magnitude) {
                return true;
            }
            chain = f->rule == EMPTY ? f->next : chain;
        }
    }
    return false;
}

/* Returns the frames that follow a cursor whose rule has ended. An item that must be unique is
 * followed by its list's REPEAT, and under that frame lies an EMPTY one for each earlier item. */
static set_id frames_after(automaton *a, const cursor *ended) {
    if (!a->rules->at[ended->rule].is_unique) {
        return ended->next;
    }
    int count;
    const cursor *lists = automaton_cursors(a, ended->next, &count);
    a->united.count = 0;
    for (int i = 0; i < count; i++) {
        cursor list = lists[i];
        cursor item = {EMPTY, .state = ended->state, .next = list.next,
                       .magnitude = ended->magnitude};
        if (!has_seen(a, &item)) {
            list.next = automaton_set(a, &item, 1);
            LIST_PUSH(&a->arena, a->united, list);
        }
    }
    return automaton_set(a, a->united.at, a->united.count);
}

set_id automaton_after(automaton *a, const cursor *ended) {
    return resume(a, frames_after(a, ended));
}

static void add_next_bytes(const rule_node *r, const cursor *c, byte_set *to) {
    if (r->type == RULE_LITERAL) {
        byte_set_add(to, ((const unsigned char *)r->data)[c->count]);
    }
    for (const char *at = "-.0123456789"; r->type == RULE_NUMBER && *at; at++) {
        byte_set_add(to, (unsigned char)*at);
    }
    for (int i = 0; i < COUNT_OF(to->bits); i++) {
        to->bits[i] |= r->type == RULE_BYTE ? ((const byte_set *)r->data)->bits[i]
                       : r->type == RULE_STRING || r->type == RULE_UNTIL ? UINT64_MAX
                                                                         : 0;
    }
}

set_notes *automaton_prepare(automaton *a, set_id state) {
    set_notes *notes = automaton_notes(a, state);
    if (notes->transitions) {
        return notes;
    }
    int count;
    const cursor *cursors = automaton_cursors(a, state, &count);
    for (int i = 0; i < count; i++) {
        add_next_bytes(&a->rules->at[cursors[i].rule], &cursors[i], &notes->may_come);
    }
    size_t slots = 0;
    for (int i = 0; i < COUNT_OF(notes->slots_before); i++) {
        notes->slots_before[i] = (uint8_t)slots;
        slots += (size_t)__builtin_popcountll(notes->may_come.bits[i]);
    }
    notes->transitions = ARENA_NEW(&a->arena, set_id, slots);
    a->note_bytes += slots * sizeof(set_id);
    return notes;
}

static set_id advance(automaton *a, set_id state, unsigned char byte) {
    int count;
    const cursor *cursors = automaton_cursors(a, state, &count);
    a->budget -= count;
    for (int i = 0; i < count; i++) {
        cursor c = cursors[i];
        int outcome = rule_step(&a->rules->at[c.rule], &c, byte);
        if (outcome & GOES_ON) {
            LIST_PUSH(&a->arena, a->reached, c);
        }
        if (outcome & ENDS) {
            set_id frames = frames_after(a, &c);
            LIST_PUSH(&a->arena, a->resuming, frames);
        }
    }
    /* Most often a single rule ends, and what follows it is already known. */
    bool is_simple = a->reached.count == 0 && a->resuming.count == 1;
    return is_simple ? resume(a, a->resuming.at[--a->resuming.count]) : settle(a);
}

set_id automaton_step(automaton *a, set_id state, unsigned char byte) {
    const set_notes *notes = automaton_prepare(a, state);
    if (!byte_set_has(&notes->may_come, byte) || a->budget < 0) {
        return DEAD;
    }
    uint64_t lower = notes->may_come.bits[byte / 64] & ((1ULL << byte % 64) - 1);
    set_id *known =
        &notes->transitions[notes->slots_before[byte / 64] + __builtin_popcountll(lower)];
    if (!*known) {
        set_id next = advance(a, state, byte);
        *known = a->budget < 0 ? 0 : next + 1;
    }
    return MAX(*known - 1, DEAD);
}

set_id automaton_take_marker(automaton *a, set_id state, int32_t token) {
    int count;
    const cursor *cursors = automaton_cursors(a, state, &count);
    for (int i = 0; i < count; i++) {
        if (rule_marker(&a->rules->at[cursors[i].rule]) == token) {
            LIST_PUSH(&a->arena, a->resuming, cursors[i].next);
        }
    }
    return settle(a);
}

/* Sets refer only to older ones, so one pass down finds those in use and one pass up copies them.
 */
set_id automaton_import(automaton *a, const automaton *from, set_id state) {
    set_id *copies = xcalloc((size_t)state + 1, sizeof *copies);
    int count;
    copies[state] = true;
    for (set_id id = state; id > DEAD; id--) {
        const cursor *cursors = automaton_cursors(from, copies[id] ? id : DEAD, &count);
        for (int i = 0; i < count; i++) {
            copies[cursors[i].next] = true;
        }
    }
    copies[DEAD] = DEAD;
    for (set_id id = DEAD + 1; id <= state; id++) {
        const cursor *cursors = automaton_cursors(from, copies[id] ? id : DEAD, &count);
        a->united.count = 0;
        for (int i = 0; i < count; i++) {
            LIST_PUSH(&a->arena, a->united, cursors[i]);
            a->united.at[i].next = copies[cursors[i].next];
        }
        copies[id] = automaton_set(a, a->united.at, count);
    }
    set_id copy = copies[state];
    free(copies);
    return copy;
}
