#include "grammar/terms.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"

enum { BUDGET = 60000000, NEW_TERM_COST = 40, TRANSITION_COST = 4, MAX_DEPTH = 200 };

/* The operands of OR and AND are sorted and distinct, so that a term has finitely many derivatives.
 * The first operand of CHAR is a set, and that of LOOP only makes it unique. */
typedef enum { NONE, ALL, END, CHAR, OR, AND, NOT, BEGIN, LOOP } term_kind;

/* In place of a character, asks whether the string may end. */
enum { AT_END = -1 };

struct term_state {
    term body;         /* Of a LOOP. */
    int32_t visit;     /* The latest search that has seen it. */
    int32_t dfa_state; /* Valid if `dfa_visit` is that of the DFA that is being built. */
    int32_t dfa_visit;
};

/* A term's kind, and then its operands. */
static const int32_t *words_of(const term_store *s, term t, int *count) {
    *count = (int)(s->terms.entries[t].size / sizeof(int32_t));
    return s->terms.entries[t].bytes;
}

static term make(term_store *s, const int32_t *words, int count) {
    if ((s->budget -= count) < 0) {
        return TERM_NONE;
    }
    term t = intern(&s->terms, words, (size_t)count * sizeof *words);
    if (t == s->states.count) {
        s->budget -= NEW_TERM_COST + count;
        LIST_PUSH(&s->arena, s->states, (struct term_state){0});
    }
    return t;
}

void terms_open(term_store *s) {
    *s = (term_store){.budget = BUDGET};
    for (int32_t kind = NONE; kind <= END; kind++) {
        make(s, &kind, 1);
    }
}

void terms_close(term_store *s) {
    interner_free(&s->terms);
    interner_free(&s->charsets);
    interner_free(&s->categories);
    arena_free(&s->arena);
}

static void push(term_store *s, term t) {
    LIST_PUSH(&s->arena, s->stack, t);
}

/* Pushes an operand of an OR or an AND, or its own operands if it is of the same kind. */
static void push_operand(term_store *s, term_kind kind, term t) {
    int count;
    const int32_t *words = words_of(s, t, &count);
    if (words[0] != (int32_t)kind) {
        push(s, t);
        return;
    }
    for (int i = 1; i < count; i++) {
        push(s, words[i]);
    }
}

static int compare_terms(const void *a, const void *b) {
    return *(const term *)a - *(const term *)b;
}

/* Pops a kind, which lies at `base`, and the operands above it, and combines them. */
static term pop_combined(term_store *s, int base) {
    term *words = s->stack.at + base;
    int count = s->stack.count - base;
    s->stack.count = base;
    term neutral = words[0] == OR ? TERM_NONE : TERM_ALL;
    term absorbing = words[0] == OR ? TERM_ALL : TERM_NONE;
    if (count > 2) {
        qsort(words + 1, (size_t)count - 1, sizeof *words, compare_terms);
    }
    int kept = 1;
    for (int i = 1; i < count; i++) {
        if (words[i] == absorbing) {
            return absorbing;
        }
        if (words[i] != neutral && (kept == 1 || words[i] != words[kept - 1])) {
            words[kept++] = words[i];
        }
    }
    return kept == 1 ? neutral : kept == 2 ? words[1] : make(s, words, kept);
}

static term combine(term_store *s, term_kind kind, term a, term b) {
    int base = s->stack.count;
    push(s, (term)kind);
    push_operand(s, kind, a);
    push_operand(s, kind, b);
    return pop_combined(s, base);
}

term term_or(term_store *s, term a, term b) {
    return combine(s, OR, a, b);
}

term term_and(term_store *s, term a, term b) {
    return combine(s, AND, a, b);
}

term term_not(term_store *s, term a) {
    return a == TERM_NONE ? TERM_ALL : a == TERM_ALL ? TERM_NONE : make(s, (int32_t[]){NOT, a}, 2);
}

int32_t terms_charset(term_store *s, charset set) {
    charset_normalize(&set);
    s->budget -= (int64_t)TRANSITION_COST * set.count;
    return intern(&s->charsets, set.at, (size_t)set.count * sizeof *set.at);
}

static int32_t one_range(term_store *s, int32_t first, int32_t last) {
    return terms_charset(s, (charset){&(char_range){first, last}, 1, 1});
}

term term_char(term_store *s, int32_t set, term next) {
    return next == TERM_NONE ? TERM_NONE : make(s, (int32_t[]){CHAR, set, next}, 3);
}

term term_begin(term_store *s, term next) {
    return make(s, (int32_t[]){BEGIN, next}, 2);
}

term term_open_loop(term_store *s) {
    return make(s, (int32_t[]){LOOP, s->terms.count}, 2);
}

void term_close_loop(term_store *s, term loop, term body) {
    s->states.at[loop].body = body;
}

term term_text(term_store *s, const char *text, size_t length) {
    term rest = TERM_END;
    for (size_t i = length; i-- > 0;) {
        int32_t c;
        if (utf8_decode(text + i, length - i, &c)) {
            rest = term_char(s, one_range(s, c, c), rest);
        }
    }
    return rest;
}

term term_at_least(term_store *s, int32_t count) {
    int32_t any = one_range(s, 0, LAST_CHARACTER);
    term rest = TERM_ALL;
    for (int32_t i = 0; i < count && s->budget >= 0; i++) {
        rest = term_char(s, any, rest);
    }
    return rest;
}

static bool set_has(const term_store *s, int32_t set, int32_t c) {
    const interned *e = &s->charsets.entries[set];
    return charset_has(e->bytes, (int)(e->size / sizeof(char_range)), c);
}

static term derive(term_store *s, term t, int32_t c, bool at_start);

/* Pushes the alternatives of a derivative. The marks of `visit` end a loop that takes no
 * character, as in (a*)*. */
static void push_derived(term_store *s, term t, int32_t c, bool at_start, int32_t visit) {
    if (s->depth == MAX_DEPTH) {
        s->budget = -1;
    }
    if (--s->budget < 0 || s->states.at[t].visit == visit) {
        return;
    }
    s->states.at[t].visit = visit;
    s->depth++;
    int count;
    const int32_t *words = words_of(s, t, &count);
    term_kind kind = (term_kind)words[0];
    if (kind == ALL || (kind == END && c == AT_END)) {
        push(s, TERM_ALL);
    } else if (kind == CHAR && set_has(s, words[1], c)) {
        push_operand(s, OR, words[2]);
    } else if (kind == LOOP) {
        push_derived(s, s->states.at[t].body, c, at_start, visit);
    } else if (kind == OR || (kind == BEGIN && at_start)) {
        for (int i = 1; i < count; i++) {
            push_derived(s, words[i], c, at_start, visit);
        }
    } else if (kind == NOT) {
        push_operand(s, OR, term_not(s, derive(s, words[1], c, at_start)));
    } else if (kind == AND) {
        int base = s->stack.count;
        push(s, AND);
        for (int i = 1; i < count; i++) {
            push_operand(s, AND, derive(s, words[i], c, at_start));
        }
        push_operand(s, OR, pop_combined(s, base));
    }
    s->depth--;
}

/* Returns what may follow `c`. For AT_END, that is TERM_ALL or TERM_NONE. */
static term derive(term_store *s, term t, int32_t c, bool at_start) {
    int base = s->stack.count;
    push(s, OR);
    push_derived(s, t, c, at_start, ++s->visit);
    return pop_combined(s, base);
}

bool term_matches(term_store *s, term t, const char *text, size_t length) {
    for (size_t at = 0; at < length && t != TERM_NONE && t != TERM_ALL;) {
        int32_t c;
        size_t size = utf8_decode(text + at, length - at, &c);
        t = size ? derive(s, t, c, at == 0) : TERM_NONE;
        at += size;
    }
    return derive(s, t, AT_END, length == 0) == TERM_ALL;
}

typedef LIST(int32_t) numbers;

static void sort_distinct(numbers *list) {
    if (list->count > 1) {
        qsort(list->at, (size_t)list->count, sizeof *list->at, compare_terms);
    }
    int kept = 0;
    for (int i = 0; i < list->count; i++) {
        if (i == 0 || list->at[i] != list->at[kept - 1]) {
            list->at[kept++] = list->at[i];
        }
    }
    list->count = kept;
}

/* Lists the character sets that a term uses. */
static numbers find_sets(term_store *s, term root, arena *scratch) {
    numbers sets = {0};
    numbers open = {0};
    int32_t visit = ++s->visit;
    LIST_PUSH(scratch, open, root);
    while (open.count > 0 && --s->budget >= 0) {
        term t = open.at[--open.count];
        int count;
        const int32_t *words = words_of(s, t, &count);
        if (s->states.at[t].visit == visit) {
            continue;
        }
        s->states.at[t].visit = visit;
        if (words[0] == CHAR) {
            LIST_PUSH(scratch, sets, words[1]);
        }
        for (int i = words[0] == CHAR ? 2 : 1; i < count; i++) {
            LIST_PUSH(scratch, open, words[0] == LOOP ? s->states.at[t].body : words[i]);
        }
    }
    sort_distinct(&sets);
    return sets;
}

/* Cuts the characters into runs at the edges of all sets. A string cannot hold a surrogate, so
 * those form a run too. */
static void find_runs(term_store *s, numbers sets, dfa *d, arena *a, arena *scratch) {
    numbers starts = {0};
    LIST_PUSH(scratch, starts, 0);
    LIST_PUSH(scratch, starts, FIRST_SURROGATE);
    LIST_PUSH(scratch, starts, LAST_SURROGATE + 1);
    for (int i = 0; i < sets.count; i++) {
        const interned *e = &s->charsets.entries[sets.at[i]];
        const char_range *ranges = e->bytes;
        for (size_t r = 0; r < e->size / sizeof *ranges; r++) {
            LIST_PUSH(scratch, starts, ranges[r].first);
            LIST_PUSH(scratch, starts, ranges[r].last < LAST_CHARACTER ? ranges[r].last + 1 : 0);
        }
    }
    sort_distinct(&starts);
    d->run_count = starts.count;
    d->run_starts = arena_copy(a, starts.at, (size_t)starts.count * sizeof *starts.at);
    d->run_classes = ARENA_NEW(a, int32_t, starts.count);
}

static bool is_surrogate(int32_t c) {
    return c >= FIRST_SURROGATE && c <= LAST_SURROGATE;
}

/* Returns a character of each class. */
static numbers find_classes(term_store *s, term root, dfa *d, arena *a, arena *scratch) {
    numbers sets = find_sets(s, root, scratch);
    find_runs(s, sets, d, a, scratch);
    numbers samples = {0};
    interner classes = {0};
    bool *signature = ARENA_NEW(scratch, bool, sets.count + 1);
    for (int32_t run = 0; run < d->run_count && (s->budget -= sets.count) >= 0; run++) {
        int32_t first = d->run_starts[run];
        for (int i = 0; i < sets.count; i++) {
            signature[i] = set_has(s, sets.at[i], first);
        }
        signature[sets.count] = is_surrogate(first);
        d->run_classes[run] = intern(&classes, signature, (size_t)sets.count + 1);
        if (d->run_classes[run] == samples.count) {
            LIST_PUSH(scratch, samples, first);
        }
        for (int32_t c = first; c <= LAST_ASCII; c++) {
            d->ascii_classes[c] = d->run_classes[run];
        }
    }
    d->class_count = samples.count;
    interner_free(&classes);
    return samples;
}

const dfa *term_dfa(term_store *s, term t, arena *a) {
    arena scratch = {0};
    dfa *d = ARENA_NEW(a, dfa, 1);
    numbers samples = find_classes(s, t, d, a, &scratch);
    numbers states = {0};
    numbers next = {0};
    int32_t visit = ++s->visit;
    /* The start is never reached again, even by an equal term, since only there does ^ hold. */
    LIST_PUSH(&scratch, states, t);
    for (int from = 0; from < states.count && s->budget >= 0; from++) {
        s->budget -= (int64_t)TRANSITION_COST * samples.count;
        for (int i = 0; i < samples.count; i++) {
            int32_t c = samples.at[i];
            term to = is_surrogate(c) ? TERM_NONE : derive(s, states.at[from], c, from == 0);
            struct term_state *known = &s->states.at[to];
            if (known->dfa_visit != visit) {
                known->dfa_visit = visit;
                known->dfa_state = states.count;
                LIST_PUSH(&scratch, states, to);
            }
            LIST_PUSH(&scratch, next, known->dfa_state);
        }
    }
    d->state_count = states.count;
    d->next = arena_copy(a, next.at, (size_t)next.count * sizeof *next.at);
    d->accepts = ARENA_NEW(a, bool, states.count);
    for (int i = 0; i < states.count; i++) {
        d->accepts[i] = derive(s, states.at[i], AT_END, i == 0) == TERM_ALL;
    }
    arena_free(&scratch);
    return s->budget >= 0 ? d : NULL;
}
