#include "grammar/json_string.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* 2 to 4 are UTF-8 sequences of that length. */
enum { AFTER_BACKSLASH = 1, HEXADECIMAL = 5 };
enum { LAST_ESCAPED = 0xFFFF };

/* Finds each state's distance from an accepting one, by a search backwards. */
static void find_distances(const dfa *d, int32_t *distances) {
    size_t edges = (size_t)d->state_count * (size_t)d->class_count;
    /* The edges into each state are chained, and numbered from 1. */
    int32_t *latest = xcalloc((size_t)d->state_count, sizeof *latest);
    int32_t *earlier = xcalloc(edges + 1, sizeof *earlier);
    int32_t *queue = xcalloc((size_t)d->state_count, sizeof *queue);
    for (size_t e = 0; e < edges; e++) {
        earlier[e + 1] = latest[d->next[e]];
        latest[d->next[e]] = (int32_t)e + 1;
    }
    int32_t end = 0;
    for (int32_t state = 0; state < d->state_count; state++) {
        distances[state] = d->accepts[state] ? 0 : UNBOUNDED;
        queue[end] = state;
        end += d->accepts[state];
    }
    for (int32_t i = 0; i < end; i++) {
        for (int32_t e = latest[queue[i]]; e; e = earlier[e]) {
            int32_t from = (e - 1) / d->class_count;
            if (distances[from] == UNBOUNDED) {
                distances[from] = distances[queue[i]] + 1;
                queue[end++] = from;
            }
        }
    }
    free(latest);
    free(earlier);
    free(queue);
}

static void find_shortest(arena *a, string_form *f) {
    const dfa *d = f->dfa;
    int32_t *row = ARENA_NEW(a, int32_t, (f->min + 1) * d->state_count);
    f->shortest = row;
    find_distances(d, row);
    for (int32_t state = 0; state < d->state_count; state++) {
        f->slack = MAX(f->slack, row[state] == UNBOUNDED ? 0 : row[state]);
    }
    for (int32_t needed = 1; needed <= f->min; needed++, row += d->state_count) {
        for (int32_t state = 0; state < d->state_count; state++) {
            int32_t best = UNBOUNDED;
            for (int32_t i = 0; i < d->class_count; i++) {
                best = MIN(best, row[d->next[state * d->class_count + i]]);
            }
            row[d->state_count + state] = best + (best != UNBOUNDED);
        }
    }
}

const string_form *string_form_new(arena *a, const dfa *d, int32_t min, int32_t max,
                                   int64_t *budget) {
    *budget -= d ? ((int64_t)min + 1) * d->state_count * (d->class_count + 2) : 0;
    if (min > max || *budget < 0) {
        return NULL;
    }
    string_form *f = ARENA_NEW(a, string_form, 1);
    *f = (string_form){d, min, .max = max};
    if (d) {
        find_shortest(a, f);
    }
    return string_is_alive(f, 0, 0) ? f : NULL;
}

bool string_form_is_endless(const string_form *f) {
    const dfa *d = f->dfa;
    for (int32_t state = 0; d && state < d->state_count; state++) {
        bool goes_on = !d->accepts[state];
        for (int32_t i = 0; i < d->class_count && !goes_on; i++) {
            goes_on = f->shortest[d->next[state * d->class_count + i]] != UNBOUNDED;
        }
        if (!goes_on) {
            return false;
        }
    }
    return f->max == UNBOUNDED;
}

static int32_t find_run(const dfa *d, int32_t c) {
    int32_t low = 0;
    for (int32_t high = d->run_count; high - low > 1;) {
        int32_t middle = (low + high) / 2;
        *(d->run_starts[middle] <= c ? &low : &high) = middle;
    }
    return low;
}

/* Whether some character from `first` to `last` may come next. */
static bool takes_some(const string_form *f, const cursor *c, int32_t first, int32_t last) {
    const dfa *d = f->dfa;
    if (first > last || (first >= FIRST_SURROGATE && last <= LAST_SURROGATE)) {
        return false;
    }
    if (!d) {
        return c->count < f->max;
    }
    for (int32_t run = find_run(d, first); run < d->run_count && d->run_starts[run] <= last;
         run++) {
        int32_t state = d->next[c->state * d->class_count + d->run_classes[run]];
        if (string_is_alive(f, state, c->count + 1)) {
            return true;
        }
    }
    return false;
}

/* A string with a pattern may not write printable ASCII as \u0041, which would only obscure it.
 * Surrogates are never allowed, since a model can write any character directly. */
static bool takes_some_escaped(const string_form *f, const cursor *c, int32_t first, int32_t last) {
    return f->dfa ? takes_some(f, c, first, MIN(last, ' ' - 1)) ||
                        takes_some(f, c, MAX(first, LAST_ASCII), last)
                  : takes_some(f, c, first, last);
}

static int take_character(const string_form *f, cursor *c, int32_t character) {
    const dfa *d = f->dfa;
    if (d) {
        int32_t class = character <= LAST_ASCII ? d->ascii_classes[character]
                                                : d->run_classes[find_run(d, character)];
        c->state = d->next[c->state * d->class_count + class];
    }
    /* Without an upper bound the count stops, so that states repeat. */
    c->count += f->max != UNBOUNDED || c->count < f->min;
    c->bits = c->missing = c->spelling = 0;
    c->hash = f->is_hashed ? (c->hash + (uint32_t)character + 1) * 0x9E3779B1U : 0;
    return string_is_alive(f, c->state, c->count) ? GOES_ON : 0;
}

/* Checks the characters that the bytes so far can still become. */
static int check_partial(const string_form *f, cursor *c) {
    static const int32_t least[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    int shift = c->missing * (c->spelling == HEXADECIMAL ? 4 : 6);
    int32_t first = c->bits << shift;
    int32_t last = MIN(first + (1 << shift) - 1, LAST_CHARACTER);
    bool fits = c->spelling == HEXADECIMAL ? takes_some_escaped(f, c, first, last)
                                           : takes_some(f, c, MAX(first, least[c->spelling]), last);
    return !fits ? 0 : c->missing ? GOES_ON : take_character(f, c, first);
}

static int begin_escape(const string_form *f, cursor *c) {
    bool fits = takes_some_escaped(f, c, 0, LAST_ESCAPED);
    for (const char *at = "\"\\/"; *at && !fits; at++) {
        fits = takes_some(f, c, *at, *at);
    }
    c->spelling = AFTER_BACKSLASH;
    return fits ? GOES_ON : 0;
}

static int continue_character(const string_form *f, cursor *c, unsigned char byte) {
    static const char letters[] = "\"\\/bfnrt";
    static const char escaped[] = "\"\\/\b\f\n\r\t";
    static const char digits[] = "0123456789abcdef";
    if (c->spelling == AFTER_BACKSLASH && byte == 'u') {
        c->spelling = HEXADECIMAL;
        c->missing = 4;
        return check_partial(f, c);
    }
    if (c->spelling == AFTER_BACKSLASH) {
        const char *letter = memchr(letters, byte, sizeof letters - 1);
        return letter ? take_character(f, c, escaped[letter - letters]) : 0;
    }
    c->missing--;
    if (c->spelling == HEXADECIMAL) {
        const char *digit = memchr(digits, byte >= 'A' ? byte | ' ' : byte, sizeof digits - 1);
        c->bits = c->bits << 4 | (digit ? (int32_t)(digit - digits) : 0);
        return digit ? check_partial(f, c) : 0;
    }
    c->bits = c->bits << 6 | (byte & 0x3F);
    return byte >> 6 == 2 ? check_partial(f, c) : 0;
}

int string_step(const string_form *f, cursor *c, unsigned char byte) {
    if (c->spelling) {
        return continue_character(f, c, byte);
    }
    if (byte == '"') {
        return c->count >= f->min && (!f->dfa || f->dfa->accepts[c->state]) ? ENDS : 0;
    }
    if (byte == '\\') {
        return begin_escape(f, c);
    }
    if (byte <= LAST_ASCII) {
        return byte < ' ' ? 0 : take_character(f, c, byte);
    }
    if (byte < 0xC2 || byte > 0xF4) {
        return 0;
    }
    c->spelling = byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
    c->missing = c->spelling - 1;
    c->bits = byte & 0x7F >> c->spelling;
    return check_partial(f, c);
}
