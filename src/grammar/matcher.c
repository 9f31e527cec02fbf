#include "grammar/matcher.h"

#include <stdlib.h>

#include "grammar/masks.h"
#include "grammar/shared.h"

/* Masks are computed on the model's thread, so this bounds how long one can delay every request. */
enum { TOKEN_BUDGET = 20000000 };
/* What a grammar may gather in states and masks, beyond twice what its replies are using. */
enum { SPARE_BYTES = 4 << 20 };

struct matcher {
    fata_grammar *grammar;
    matcher *next, **link;
    set_id state;
};

/* Starts a new automaton that has only the states in use. */
static void drop_unused(fata_grammar *g) {
    automaton *fresh = automaton_new(&g->rules);
    fresh->budget = INT64_MAX;
    arena scratch = {0};
    /* One set refers to them all, so that a single pass copies them. */
    cursor_list roots = {0};
    for (const matcher *m = g->matchers; m; m = m->next) {
        LIST_PUSH(&scratch, roots, (cursor){.count = roots.count, .next = m->state});
    }
    g->automaton->budget = INT64_MAX;
    set_id all = automaton_set(g->automaton, roots.at, roots.count);
    int count;
    const cursor *copies =
        automaton_cursors(fresh, automaton_import(fresh, g->automaton, all), &count);
    set_id *states = ARENA_NEW(&scratch, set_id, count);
    for (int i = 0; i < count; i++) {
        states[copies[i].count] = copies[i].next;
    }
    for (matcher *m = g->matchers; m; m = m->next) {
        m->state = *states++;
    }
    arena_free(&scratch);
    automaton_free(g->automaton);
    g->automaton = fresh;
    g->kept_bytes = automaton_bytes(fresh);
}

/* Locks the grammar, and returns its automaton with a new budget. */
static automaton *begin_work(fata_grammar *g) {
    pthread_mutex_lock(&g->lock);
    if (automaton_bytes(g->automaton) > 2 * g->kept_bytes + SPARE_BYTES) {
        drop_unused(g);
    }
    g->automaton->budget = TOKEN_BUDGET;
    return g->automaton;
}

matcher *matcher_new(fata_grammar *g) {
    matcher *m = xcalloc(1, sizeof *m);
    set_id start = automaton_start(begin_work(g));
    *m = (matcher){g, g->matchers, &g->matchers, start};
    if (m->next) {
        m->next->link = &m->next;
    }
    g->matchers = m;
    pthread_mutex_unlock(&g->lock);
    return m;
}

void matcher_free(matcher *m) {
    if (m) {
        pthread_mutex_lock(&m->grammar->lock);
        *m->link = m->next;
        if (m->next) {
            m->next->link = m->link;
        }
        pthread_mutex_unlock(&m->grammar->lock);
        free(m);
    }
}

static bool is_final(const automaton *a, set_id state) {
    int count;
    const cursor *cursors = automaton_cursors(a, state, &count);
    bool found = false;
    for (int i = 0; i < count; i++) {
        const rule_node *r = &a->rules->at[cursors[i].rule];
        found |= r->type == RULE_FINISH || (r->type == RULE_UNTIL && r->min == 0);
    }
    return found;
}

fata_status matcher_mask(matcher *m, uint32_t *allowed, int32_t size, bool *may_end,
                         fata_error *err) {
    automaton *a = begin_work(m->grammar);
    bool goes_on = masks_fill(a, m->grammar->vocabulary, m->state, allowed, size);
    bool is_spent = a->budget < 0 || m->state == DEAD;
    *may_end = !is_spent && is_final(a, m->state);
    pthread_mutex_unlock(&m->grammar->lock);
    if (is_spent) {
        return FAIL(err, FATA_INVALID, "the schema allows too many readings of the same text");
    }
    return goes_on || *may_end
               ? FATA_OK
               : FAIL(err, FATA_INVALID, "the model has no token for what the format needs next");
}

void matcher_accept(matcher *m, int32_t token) {
    size_t length;
    const char *bytes = tokenizer_bytes(m->grammar->vocabulary->tokenizer, token, &length);
    automaton *a = begin_work(m->grammar);
    set_id after_marker = automaton_take_marker(a, m->state, token);
    for (size_t i = 0; i < length && after_marker == DEAD; i++) {
        m->state = automaton_step(a, m->state, (unsigned char)bytes[i]);
    }
    m->state = after_marker == DEAD ? m->state : after_marker;
    pthread_mutex_unlock(&m->grammar->lock);
}
