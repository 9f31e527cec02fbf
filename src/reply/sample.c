#include "reply/sample.h"

#include <ctype.h>
#include <string.h>

#include "base/strbuf.h"

#define GAP "$gap"

typedef struct {
    const char *at;
    const char *group, *placeholder;
    strbuf out;
} sampler;

static bool sample_choices(sampler *s);

static bool skip(sampler *s, const char *text) {
    bool is_next = strncmp(s->at, text, strlen(text)) == 0;
    s->at += is_next ? strlen(text) : 0;
    return is_next;
}

static void skip_past(sampler *s, char end) {
    while (*s->at && *s->at != end) {
        s->at += 1 + (*s->at == '\\' && s->at[1]);
    }
    s->at += *s->at != 0;
}

/* The pattern has compiled, which bounds the depth of its groups. */
static bool sample_group(sampler *s) {
    size_t start = s->out.length;
    bool looks = skip(s, "?=") || skip(s, "?!") || skip(s, "?<=") || skip(s, "?<!");
    bool is_named = !looks && (skip(s, "?P<") || skip(s, "?<"));
    bool is_wanted = is_named && skip(s, s->group) && *s->at == '>';
    if (is_named) {
        skip_past(s, '>');
    }
    skip(s, "?:");
    bool is_literal = sample_choices(s);
    skip(s, ")");
    if (looks || is_wanted) {
        strbuf_truncate(&s->out, start);
        strbuf_puts(&s->out, is_wanted ? s->placeholder : "");
    }
    return is_literal || looks || is_wanted;
}

static bool sample_atom(sampler *s) {
    char c = *s->at++;
    if (c == '(') {
        return sample_group(s);
    }
    if (c == '[') {
        skip_past(s, ']');
        return false;
    }
    if (c == '\\' && *s->at) {
        c = *s->at++;
        strbuf_append(&s->out, c == 'n' ? "\n" : c == 's' ? " " : &c, 1);
        return c == 'n' || c == 's' || (c != '$' && !isalnum((unsigned char)c));
    }
    strbuf_append(&s->out, &c, c != '^' && c != '$');
    while ((*s->at & 0xC0) == 0x80) {
        strbuf_append(&s->out, s->at++, 1);
    }
    return c != '.';
}

static bool sample_sequence(sampler *s) {
    bool is_literal = true;
    while (*s->at && *s->at != '|' && *s->at != ')') {
        size_t start = s->out.length;
        if (skip(s, "\\s*")) {
            strbuf_puts(&s->out, GAP);
            continue;
        }
        bool is_plain = sample_atom(s);
        if (skip(s, "*") || skip(s, "?")) {
            strbuf_truncate(&s->out, start);
            is_plain = true;
        } else if (*s->at == '{' && isdigit((unsigned char)s->at[1])) {
            skip_past(s, '}');
            is_plain = false;
        }
        s->at += strspn(s->at, "+?");
        is_literal &= is_plain;
    }
    return is_literal;
}

static bool sample_choices(sampler *s) {
    bool is_literal = sample_sequence(s);
    size_t end = s->out.length;
    while (skip(s, "|")) {
        sample_sequence(s);
    }
    strbuf_truncate(&s->out, end);
    return is_literal;
}

const char *sample_of_pattern(arena *a, const char *pattern, const char *group,
                              const char *placeholder) {
    sampler s = {pattern ? pattern : "", group, placeholder, {0}};
    strbuf_puts(&s.out, "");
    bool is_literal = sample_choices(&s);
    size_t gap = strlen(GAP);
    size_t start = strncmp(s.out.text, GAP, gap) == 0 ? gap : 0;
    size_t end = s.out.length;
    end -= end >= start + gap && strcmp(s.out.text + end - gap, GAP) == 0 ? gap : 0;
    const char *text = is_literal ? arena_strndup(a, s.out.text + start, end - start) : NULL;
    strbuf_free(&s.out);
    return text;
}
