/* A pushdown automaton that is made deterministic as it runs.
 *
 * A state is a set of cursors, one for each place in the grammar that the bytes so far can have
 * reached. A cursor's `next` is a set of frames: the rules that may follow, each with a `next` of
 * its own. After `[tr`, for example:
 *
 *     {"true", 2 bytes in}  ->  {("," item)*}  ->  {"]"}  ->  {FINISH}
 *
 * Readings that begin the same rule at the same byte share its cursors, and only their frames are
 * united. So a recursive union costs as much at depth 100 as at depth 1. Sets are interned and
 * never change, which lets each remember its transitions and its mask. Not thread-safe. */
#ifndef FATA_GRAMMAR_AUTOMATON_H
#define FATA_GRAMMAR_AUTOMATON_H

#include "grammar/rules.h"

/* A set of cursors or of frames. It refers only to older ones. */
typedef int32_t set_id;

enum { DEAD = 0 }; /* The empty set. */

typedef struct {
    byte_set may_come;
    uint8_t slots_before[4]; /* The bits of may_come in earlier words. */
    set_id *transitions;     /* For each bit of may_come: a state plus 1, or 0 if not known. */
    set_id resumed;          /* For frames, likewise. */
    int32_t visit;
    const struct stored_mask *mask;
} set_notes;

typedef LIST(cursor) cursor_list;

typedef struct {
    const rule_set *rules;
    interner sets;
    arena arena;
    size_t note_bytes;
    int32_t visit;
    /* Steps that are left. Once this is negative, every result is DEAD and none is remembered. */
    int64_t budget;
    cursor_list heap, reached, united;
    LIST(set_id) resuming;
} automaton;

automaton *automaton_new(const rule_set *rules);
void automaton_free(automaton *a);
size_t automaton_bytes(const automaton *a);

const cursor *automaton_cursors(const automaton *a, set_id set, int *count);
set_notes *automaton_notes(automaton *a, set_id set);
/* Interns a set. It reorders the cursors. */
set_id automaton_set(automaton *a, cursor *cursors, int count);

set_id automaton_start(automaton *a);
/* The state after a cursor's rule has ended. */
set_id automaton_after(automaton *a, const cursor *ended);
/* Fills in the notes' may_come, which holds at least the bytes that fit. */
set_notes *automaton_prepare(automaton *a, set_id state);
set_id automaton_step(automaton *a, set_id state, unsigned char byte);
/* Returns DEAD unless some cursor awaits this very token. */
set_id automaton_take_marker(automaton *a, set_id state, int32_t token);

/* Copies a state, with all that it refers to, from another automaton of the same rules. */
set_id automaton_import(automaton *a, const automaton *from, set_id state);

#endif
