#include "grammar/regex.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"

enum { MAX_DEPTH = 50, NO_LIMIT = INT32_MAX, CATEGORY_COST = 1000000, PIECE_COST = 20 };

typedef enum { SET, SEQUENCE, CHOICE, REPEAT, AHEAD, NOT_AHEAD, START, END } piece_kind;

typedef struct piece {
    piece_kind kind;
    const struct piece *last;   /* Its last part. */
    const struct piece *before; /* The part before it, in its parent. */
    int32_t min, max;
    int32_t sets[2]; /* By reading. */
} piece;

typedef struct {
    term_store *store;
    arena arena;
    const char *at, *end;
    const char *problem;
    int depth;
    bool ignores_case, has_non_word;
} parser;

/* A class as JavaScript reads it, and as Python does. */
typedef struct {
    charset ascii, unicode;
} char_class;

static void refuse(parser *p, const char *problem) {
    p->problem = p->problem ? p->problem : problem;
    p->at = p->end;
}

static bool take(parser *p, const char *text) {
    bool found = strncmp(p->at, text, strlen(text)) == 0;
    p->at += found ? strlen(text) : 0;
    return found;
}

static int32_t take_character(parser *p) {
    int32_t c = 0;
    size_t size = utf8_decode(p->at, (size_t)(p->end - p->at), &c);
    p->at += size;
    if (!size) {
        refuse(p, "ends too early");
    }
    return size ? c : 0;
}

static piece *piece_new(parser *p, piece_kind kind, const piece *last) {
    if ((p->store->budget -= PIECE_COST) < 0) {
        refuse(p, "is too complex");
    }
    piece *made = ARENA_NEW(&p->arena, piece, 1);
    *made = (piece){kind, .last = last};
    return made;
}

static void add_range(parser *p, char_class *to, int32_t first, int32_t last) {
    charset_add(&p->arena, &to->ascii, first, last);
    charset_add(&p->arena, &to->unicode, first, last);
}

/* `ranges` has a first and a last character for each. */
static void add_ranges(parser *p, char_class *to, const char *ranges) {
    for (; *ranges; ranges += 2) {
        add_range(p, to, ranges[0], ranges[1]);
    }
}

static void add_class(parser *p, char_class *to, char_class from, bool is_negated) {
    arena *a = &p->arena;
    p->store->budget -= from.ascii.count + from.unicode.count;
    charset_add_all(a, &to->ascii, is_negated ? charset_complement(a, from.ascii) : from.ascii);
    charset_add_all(a, &to->unicode,
                    is_negated ? charset_complement(a, from.unicode) : from.unicode);
}

/* The store keeps each category, since finding one is slow. */
static void add_category(parser *p, charset *to, const char *name, size_t length) {
    term_store *s = p->store;
    int32_t id = intern(&s->categories, name, length);
    charset *known = s->categories.entries[id].value;
    if (!known) {
        known = s->categories.entries[id].value = ARENA_NEW(&s->arena, charset, 1);
        s->budget -= CATEGORY_COST;
        charset_add_category(&s->arena, known, arena_strndup(&p->arena, name, length));
    }
    if (known->count == 0) {
        refuse(p, "has a \\p that is no short general category, such as \\p{L}");
    }
    charset_add_all(&p->arena, to, *known);
}

static char_class spaces(parser *p) {
    static const char_range wide[] = {{0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
                                      {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                                      {0x3000, 0x3000}};
    char_class set = {0};
    add_ranges(p, &set, "\t\r  ");
    for (int i = 0; i < COUNT_OF(wide); i++) {
        add_range(p, &set, wide[i].first, wide[i].last);
    }
    charset_add(&p->arena, &set.ascii, 0xFEFF, 0xFEFF);
    charset_add(&p->arena, &set.unicode, 0x1C, 0x1F);
    charset_add(&p->arena, &set.unicode, 0x85, 0x85);
    return set;
}

/* Adds all that may be a letter past ASCII. U+FEFF is left out, since only JavaScript's \s has it.
 */
static void add_letters(parser *p, charset *to) {
    charset_add(&p->arena, to, 0xAA, 0xFEFE);
    charset_add(&p->arena, to, 0xFF00, LAST_CHARACTER);
}

/* The set of \d, \w, \s or \p{...}. */
static char_class named_class(parser *p, int letter) {
    char_class set = {0};
    if (letter == 's') {
        return spaces(p);
    }
    if (letter == 'p') {
        size_t length = take(p, "{") ? strcspn(p->at, "}") : 0;
        const char *name = p->at;
        p->at += length;
        take(p, "}");
        add_category(p, &set.ascii, length ? name : "?", MAX(length, 1));
        charset_add_all(&p->arena, &set.unicode, set.ascii);
        return set;
    }
    add_ranges(p, &set, letter == 'd' ? "09" : "09AZ__az");
    /* The exact digits are slow to find. Only beside \W would letters among them do harm. */
    if (letter == 'd' && p->has_non_word) {
        add_category(p, &set.unicode, "Nd", 2);
    } else if (letter == 'd') {
        charset_add(&p->arena, &set.unicode, 0x660, 0x1FFF);
        charset_add(&p->arena, &set.unicode, 0xA620, 0xABFF);
        charset_add(&p->arena, &set.unicode, 0xFF10, 0xFF19);
        charset_add(&p->arena, &set.unicode, 0x10000, 0x1EFFF);
        charset_add(&p->arena, &set.unicode, 0x1FBF0, 0x1FBF9);
    } else {
        add_letters(p, &set.unicode);
    }
    return set;
}

static int32_t take_hex(parser *p, int digits) {
    bool has_braces = take(p, "{");
    int32_t value = 0;
    int count = 0;
    for (; isxdigit((unsigned char)*p->at) && count < (has_braces ? 6 : digits); count++) {
        value = 16 * value + (int32_t)strtol((char[]){*p->at++, 0}, NULL, 16);
    }
    if (has_braces ? !take(p, "}") || !count || value > LAST_CHARACTER : count < digits) {
        refuse(p, "has a bad hexadecimal escape");
        return 0;
    }
    return value;
}

enum { IS_CLASS = -1 };

/* Reads one member of a class. Returns its character, or adds a set such as \d and returns
 * IS_CLASS. */
static int32_t take_member(parser *p, char_class *to) {
    static const char letters[] = "tnvfr0";
    static const char controls[] = "\t\n\v\f\r";
    bool is_escape = take(p, "\\");
    int32_t c = take_character(p);
    if (!is_escape || c > LAST_ASCII || !isalnum(c)) {
        return c;
    }
    if (strchr("dwsp", tolower(c))) {
        add_class(p, to, named_class(p, tolower(c)), isupper(c));
        return IS_CLASS;
    }
    if (c == 'x' || c == 'u') {
        return take_hex(p, c == 'x' ? 2 : 4);
    }
    const char *letter = strchr(letters, c);
    if (!letter || (c == '0' && isdigit((unsigned char)*p->at))) {
        refuse(p, "has a word boundary, a backreference or an unknown escape");
        return 0;
    }
    return controls[letter - letters];
}

/* Adds the other case of each ASCII letter. */
static void fold_case(parser *p, char_class *set) {
    charset_normalize(&set->ascii);
    int count = set->ascii.count;
    for (int32_t c = 'A'; c <= 'z'; c++) {
        if (isalpha(c) && charset_has(set->ascii.at, count, c)) {
            LIST_PUSH(&p->arena, set->ascii, (char_range){c ^ ' ', c ^ ' '});
            charset_add(&p->arena, &set->unicode, c ^ ' ', c ^ ' ');
        }
    }
    add_letters(p, &set->unicode);
}

static piece *set_piece(parser *p, char_class members, bool is_negated) {
    arena *a = &p->arena;
    if (p->ignores_case) {
        fold_case(p, &members);
    }
    char_class set = {0};
    add_class(p, &set, members, is_negated);
    charset either = {0};
    charset_add_all(a, &either, set.ascii);
    charset_add_all(a, &either, set.unicode);
    charset outside = charset_complement(a, set.ascii);
    charset_add_all(a, &outside, charset_complement(a, set.unicode));
    piece *made = piece_new(p, SET, NULL);
    made->sets[READ_NARROW] = terms_charset(p->store, charset_complement(a, outside));
    made->sets[READ_WIDE] = terms_charset(p->store, either);
    return made;
}

static piece *parse_brackets(parser *p) {
    bool is_negated = take(p, "^");
    char_class set = {0};
    while (!take(p, "]") && !p->problem && p->store->budget >= 0) {
        if (strncmp(p->at, "[:", 2) == 0 && isalpha((unsigned char)p->at[2])) {
            refuse(p, "has a POSIX class");
        }
        int32_t first = take_member(p, &set);
        int32_t last = first;
        if (first != IS_CLASS && p->at[0] == '-' && p->at[1] != ']') {
            p->at++;
            last = take_member(p, &set);
        }
        if (first != IS_CLASS && last == IS_CLASS) {
            add_range(p, &set, '-', '-');
            last = first;
        }
        if (last < first) {
            refuse(p, "has a range that runs backwards");
        } else if (first != IS_CLASS) {
            add_range(p, &set, first, last);
        }
    }
    return set_piece(p, set, is_negated);
}

static piece *parse_choice(parser *p);

static piece *parse_group(parser *p) {
    piece_kind kind = take(p, "?=") ? AHEAD : take(p, "?!") ? NOT_AHEAD : SEQUENCE;
    if (take(p, "?<=") || take(p, "?<!")) {
        refuse(p, "has a lookbehind");
    } else if (take(p, "?<") || take(p, "?P<")) {
        p->at += strcspn(p->at, ">");
        take(p, ">");
    } else if (!take(p, "?:") && take(p, "?")) {
        refuse(p, "has a flag other than a leading (?i)");
    }
    if (++p->depth > MAX_DEPTH) {
        refuse(p, "nests too deeply");
    }
    piece *group = piece_new(p, kind, parse_choice(p));
    p->depth--;
    if (!take(p, ")")) {
        refuse(p, "has a ( that is never closed");
    }
    return group;
}

static piece *parse_atom(parser *p) {
    char_class set = {0};
    if (take(p, "(")) {
        return parse_group(p);
    }
    if (take(p, "[")) {
        return parse_brackets(p);
    }
    if (take(p, "^") || take(p, "\\A")) {
        return piece_new(p, START, NULL);
    }
    if (take(p, "$") || take(p, "\\z") || take(p, "\\Z")) {
        return piece_new(p, END, NULL);
    }
    if (take(p, ".")) {
        add_ranges(p, &set, "\n\n");
        charset_add(&p->arena, &set.ascii, '\r', '\r');
        charset_add(&p->arena, &set.ascii, 0x2028, 0x2029);
        bool ignores_case = p->ignores_case;
        p->ignores_case = false;
        piece *dot = set_piece(p, set, true);
        p->ignores_case = ignores_case;
        return dot;
    }
    if (take(p, "*") || take(p, "+") || take(p, "?")) {
        refuse(p, "has a quantifier with nothing to repeat");
    }
    int32_t c = take_member(p, &set);
    if (c != IS_CLASS) {
        add_range(p, &set, c, c);
    }
    return set_piece(p, set, false);
}

static int32_t take_count(const char **at, int32_t fallback) {
    if (!isdigit((unsigned char)**at)) {
        return fallback;
    }
    long count = strtol(*at, (char **)at, 10);
    return (int32_t)MIN(count, NO_LIMIT);
}

/* Reads a quantifier. A brace that begins none is an ordinary character. */
static bool take_quantifier(parser *p, int32_t *min, int32_t *max) {
    *min = *p->at == '+';
    *max = *p->at == '?' ? 1 : NO_LIMIT;
    if (take(p, "*") || take(p, "+") || take(p, "?")) {
        return true;
    }
    if (*p->at != '{' || p->at[1] == '}') {
        return false;
    }
    const char *at = p->at + 1;
    *max = *min = take_count(&at, 0);
    if (*at == ',') {
        at++;
        *max = take_count(&at, NO_LIMIT);
    }
    if (*at == '}') {
        p->at = at + 1;
    }
    return *at == '}';
}

static piece *parse_sequence(parser *p) {
    piece *sequence = piece_new(p, SEQUENCE, NULL);
    while (p->at < p->end && *p->at != '|' && *p->at != ')') {
        piece *part = parse_atom(p);
        int32_t min, max;
        if (take_quantifier(p, &min, &max)) {
            take(p, "?"); /* A lazy quantifier matches the same strings. */
            part = piece_new(p, REPEAT, part);
            part->min = min;
            part->max = max;
            if (max < min) {
                refuse(p, "has a quantifier that runs backwards");
            }
        }
        part->before = sequence->last;
        sequence->last = part;
    }
    return sequence;
}

static piece *parse_choice(parser *p) {
    piece *choice = piece_new(p, CHOICE, NULL);
    do {
        piece *part = parse_sequence(p);
        part->before = choice->last;
        choice->last = part;
    } while (take(p, "|"));
    return choice;
}

static term translate(term_store *s, const piece *p, reading r, term next);

static term translate_repeat(term_store *s, const piece *p, reading r, term next) {
    term rest = next;
    if (p->max == NO_LIMIT) {
        rest = term_open_loop(s);
        term_close_loop(s, rest, term_or(s, next, translate(s, p->last, r, rest)));
    }
    for (int32_t i = p->min; p->max != NO_LIMIT && i < p->max && s->budget >= 0; i++) {
        rest = term_or(s, next, translate(s, p->last, r, rest));
    }
    for (int32_t i = 0; i < p->min && s->budget >= 0; i++) {
        rest = translate(s, p->last, r, rest);
    }
    return rest;
}

/* Returns the term of a piece that `next` follows. */
static term translate(term_store *s, const piece *p, reading r, term next) {
    term result = p->kind == SEQUENCE ? next : TERM_NONE;
    switch (--s->budget < 0 ? START : p->kind) {
    case SET:
        return term_char(s, p->sets[r], next);
    case REPEAT:
        return translate_repeat(s, p, r, next);
    case AHEAD:
        return term_and(s, translate(s, p->last, r, TERM_ALL), next);
    case NOT_AHEAD:
        return term_and(s, term_not(s, translate(s, p->last, reading_opposite(r), TERM_ALL)), next);
    case START:
        return term_begin(s, next);
    case END:
        /* Python's $ also holds before a final line feed. */
        result = term_or(s, TERM_END, r == READ_WIDE ? term_text(s, "\n", 1) : TERM_NONE);
        return next == TERM_ALL ? result : term_and(s, result, next);
    default:
        for (const piece *part = p->last; part; part = part->before) {
            result = p->kind == SEQUENCE ? translate(s, part, r, result)
                                         : term_or(s, result, translate(s, part, r, next));
        }
        return result;
    }
}

static bool is_anchored(const piece *choice) {
    bool all = true;
    for (const piece *sequence = choice->last; sequence; sequence = sequence->before) {
        const piece *first = sequence->last;
        while (first && first->before) {
            first = first->before;
        }
        all &= first && first->kind == START;
    }
    return all;
}

const char *regex_compile(term_store *s, const char *pattern, size_t length, reading r, term *out) {
    parser p = {s, .at = pattern, .end = pattern + length};
    p.ignores_case = take(&p, "(?i)");
    p.has_non_word = strstr(pattern, "\\W") != NULL;
    const piece *root = parse_choice(&p);
    if (p.at < p.end) {
        refuse(&p, "has a ) that closes nothing");
    }
    *out = p.problem ? TERM_NONE : translate(s, root, r, TERM_ALL);
    if (!is_anchored(root)) {
        charset any = charset_complement(&p.arena, (charset){0});
        term search = term_open_loop(s);
        term_close_loop(s, search, term_or(s, *out, term_char(s, terms_charset(s, any), search)));
        *out = search;
    }
    arena_free(&p.arena);
    return p.problem ? p.problem : s->budget < 0 ? "is too complex" : NULL;
}
