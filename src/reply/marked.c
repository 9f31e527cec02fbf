#include "reply/marked.h"

#include <ctype.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/util.h"

enum { MIN_MARKER_BYTES = 4, MAX_MARKER_BYTES = 64, MAX_GROUPS = 31 };

void marked_append(marked_text *t, span bytes, int flags) {
    strbuf_append(&t->bytes, bytes.at, bytes.length);
    strbuf_append(&t->flags, bytes.at, bytes.length);
    memset(t->flags.text + t->flags.length - bytes.length, flags, bytes.length);
}

void marked_free(marked_text *t) {
    strbuf_free(&t->bytes);
    strbuf_free(&t->flags);
    pcre2_match_data_free(t->scratch);
}

span marked_slice(const marked_text *t, size_t start, size_t end) {
    return (span){t->bytes.text ? t->bytes.text + start : "", end - start};
}

bool marked_has_marker(const marked_text *t, size_t start, size_t end) {
    while (start < end && !(t->flags.text[start] & BYTE_MARKER)) {
        start++;
    }
    return start < end;
}

size_t marked_skip_spaces(const marked_text *t, size_t at) {
    while (at < t->bytes.length && is_space(t->bytes.text[at])) {
        at++;
    }
    return at;
}

span without_spaces(span s) {
    while (s.length > 0 && is_space(s.at[s.length - 1])) {
        s.length--;
    }
    while (s.length > 0 && is_space(*s.at)) {
        s = span_slice(s, 1, s.length);
    }
    return s;
}

/* Some tokenizers add plain words and runs of white space, which are no markers. */
static bool may_begin_marker(char c) {
    return c == '<' || c == '[' || (unsigned char)c >= 0xC0;
}

static void find_markers(arena *a, const tokenizer *tokens, const char *pattern, marker_list *out) {
    char *letters = arena_printf(a, "%s", pattern);
    size_t count = 0;
    for (const char *p = pattern; *p; p++) {
        p += *p == '\\' && ispunct((unsigned char)p[1]);
        letters[count++] = *p;
    }
    for (size_t at = 0; at < count; at++) {
        size_t longest = may_begin_marker(letters[at]) ? MIN(count - at, MAX_MARKER_BYTES) : 0;
        for (size_t length = longest; length >= MIN_MARKER_BYTES; length--) {
            int32_t token = tokenizer_added_id(tokens, letters + at, length);
            if (token >= 0) {
                LIST_PUSH(a, *out, (marker){{letters + at, length}, token});
                at += length - 1;
                break;
            }
        }
    }
}

static int group_number(const pcre2_code *regex, const char *name) {
    return MAX(pcre2_substring_number_from_name(regex, (PCRE2_SPTR)name), 0);
}

fata_status delimiter_compile(arena *a, const tokenizer *tokens, const char *pattern,
                              const char *name_group, delimiter *out, fata_error *err) {
    int cause;
    size_t offset;
    uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_DOTALL | PCRE2_NEVER_BACKSLASH_C;
    pcre2_code *regex =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, options, &cause, &offset, NULL);
    if (!regex) {
        PCRE2_UCHAR why[128];
        pcre2_get_error_message(cause, why, sizeof why);
        return FAIL(err, FATA_INVALID, "the pattern '%.200s' is not valid: %s", pattern, why);
    }
    *out = (delimiter){regex, .name_group = group_number(regex, name_group),
                       .value_group = group_number(regex, "value")};
    find_markers(a, tokens, pattern, &out->markers);
    uint32_t groups = 0;
    pcre2_pattern_info(regex, PCRE2_INFO_CAPTURECOUNT, &groups);
    if (groups > MAX_GROUPS) {
        return FAIL(err, FATA_UNSUPPORTED, "the pattern '%.200s' has over %d groups", pattern,
                    MAX_GROUPS);
    }
    return FATA_OK;
}

void delimiter_free(delimiter *d) {
    pcre2_code_free(d->regex);
}

const char *pattern_of_literal(arena *a, const char *text) {
    char *pattern = ARENA_NEW(a, char, 2 * strlen(text) + 1);
    for (char *to = pattern; *text; text++) {
        if (strchr("\\^$.|?*+()[]{}", *text)) {
            *to++ = '\\';
        }
        *to++ = *text;
    }
    return pattern;
}

static bool has_spelled_marker(const delimiter *d, const marked_text *t, size_t start, size_t end) {
    for (int i = 0; i < d->markers.count && t->flags.text; i++) {
        span wanted = d->markers.at[i].text;
        const char *text = t->bytes.text;
        for (size_t at = start; at < end; at++) {
            const char *found = memmem(text + at, end - at, wanted.at, wanted.length);
            at = found ? (size_t)(found - text) : end;
            if (found && !(t->flags.text[at] & BYTE_MARKER)) {
                return true;
            }
        }
    }
    return false;
}

static span group_text(const marked_text *t, const size_t *offsets, int group, int count) {
    bool is_set = group > 0 && group < count && offsets[2 * group] != PCRE2_UNSET;
    return is_set ? marked_slice(t, offsets[2 * group], offsets[2 * group + 1]) : span_of("");
}

match match_none(const marked_text *t) {
    return (match){MATCH_NONE, t->bytes.length, t->bytes.length, .name = {"", 0}, .value = {"", 0}};
}

match delimiter_find(const delimiter *d, marked_text *t, size_t from, int options) {
    span text = marked_slice(t, 0, t->bytes.length);
    uint32_t flags = PCRE2_NO_UTF_CHECK | (t->has_ended ? 0 : PCRE2_PARTIAL_HARD) |
                     (options & FIND_HERE ? PCRE2_ANCHORED : 0) |
                     (options & FIND_NOT_EMPTY ? PCRE2_NOTEMPTY : 0);
    t->scratch = t->scratch ? t->scratch : pcre2_match_data_create(MAX_GROUPS + 1, NULL);
    while (d->regex && t->scratch && from <= text.length) {
        while (from < text.length && (text.at[from] & 0xC0) == 0x80) {
            from++;
        }
        int count =
            pcre2_match(d->regex, (PCRE2_SPTR)text.at, text.length, from, flags, t->scratch, NULL);
        const size_t *offsets = pcre2_get_ovector_pointer(t->scratch);
        if (count == PCRE2_ERROR_PARTIAL) {
            return (match){MATCH_PENDING, offsets[0], text.length, .name = {"", 0},
                           .value = {"", 0}};
        }
        /* \K can move a match's start anywhere. */
        if (count <= 0 || offsets[0] < from || offsets[0] > offsets[1]) {
            break;
        }
        match m = {MATCH_WHOLE, offsets[0], offsets[1],
                   group_text(t, offsets, d->name_group, count),
                   group_text(t, offsets, d->value_group, count)};
        if (options & FIND_SPELLED || !has_spelled_marker(d, t, m.start, m.end)) {
            return m;
        }
        from = options & FIND_HERE ? SIZE_MAX : m.start + 1;
    }
    return match_none(t);
}

bool match_precedes(match a, match b) {
    if (a.kind == MATCH_NONE || b.kind == MATCH_NONE) {
        return a.kind != MATCH_NONE;
    }
    if (a.start != b.start) {
        return a.start < b.start;
    }
    return b.kind == MATCH_WHOLE && (a.kind == MATCH_PENDING || a.end > b.end);
}
