#include "tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

#include "base/util.h"

/* Oniguruma's \s. PCRE2's also has U+180E. */
#define SPACES "\\t-\\r\\x{85}\\p{Z}"

/* Real patterns backtrack over a run a few times; this stops those that do much more. */
enum { BASE_MATCH_LIMIT = 10 * 1000 * 1000, MATCH_LIMIT_PER_BYTE = 16 };

/* The length of the construct at `at` if Oniguruma and PCRE2 read it differently, else 0. */
static int disputed_length(const char *at, bool in_class) {
    if (at[0] == '\\' && (at[1] == 'p' || at[1] == 'P')) {
        /* General categories agree. Scripts, whose names are longer, do not. */
        size_t length = strcspn(at, "}") + 1;
        return length > strlen("\\p{Lu}") ? (int)length : 0;
    }
    if (at[0] == '\\') {
        return at[1] && strchr("bBEhHKQvVwW", at[1]) ? 2 : 0;
    }
    if (in_class) {
        return at[0] == '[' ? 1 : 2 * (strncmp(at, "&&", 2) == 0);
    }
    if (at[0] == '{') {
        size_t bounds = strspn(at + 1, "0123456789,");
        if (bounds > 0 && (at[1] == ',' || strncmp(at + 1 + bounds, "}+", 2) == 0)) {
            return (int)bounds + 3;
        }
    }
    return 3 * (strncmp(at, "(?m", 3) == 0);
}

static fata_status translate(const char *source, strbuf *out, fata_error *err) {
    bool in_class = false;
    for (const char *at = source; *at;) {
        int disputed = disputed_length(at, in_class);
        if (disputed) {
            return FAIL(err, FATA_UNSUPPORTED, "regex syntax \"%.*s\" is not supported", disputed,
                        at);
        }
        size_t length = at[0] == '\\' && at[1] ? 2 : 1;
        if (length == 2 && at[1] == 's') {
            strbuf_puts(out, in_class ? SPACES : "[" SPACES "]");
        } else if (length == 2 && at[1] == 'S') {
            strbuf_puts(out, in_class ? "\\S\\x{180e}" : "[^" SPACES "]");
        } else {
            strbuf_append(out, at, length);
        }
        in_class = at[0] == '[' || (in_class && at[0] != ']');
        at += length;
    }
    return FATA_OK;
}

fata_status pattern_from_regex(span source, pattern *out, fata_error *err) {
    fata_status status = FATA_OK;
    strbuf translated = {0};
    *out = (pattern){.source = source};
    if (source.length == 0 || memchr(source.at, '\0', source.length)) {
        return FAIL(err, FATA_UNSUPPORTED, "a regex that is empty or holds NUL is not supported");
    }
    TRY_OR_DONE(translate(source.at, &translated, err));
    int cause = 0;
    size_t offset = 0;
    uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    out->regex = pcre2_compile((PCRE2_SPTR)translated.text, translated.length, options, &cause,
                               &offset, NULL);
    if (!out->regex) {
        PCRE2_UCHAR why[128];
        pcre2_get_error_message(cause, why, sizeof why);
        status = FAIL(err, FATA_INVALID, "regex \"%.*s\": %s", SPAN_SHOWN(source), (char *)why);
        goto done;
    }
    /* Where this fails, PCRE2 interprets the pattern. */
    pcre2_jit_compile(out->regex, PCRE2_JIT_COMPLETE);
done:
    strbuf_free(&translated);
    return status;
}

fata_status pattern_from_json(arena *a, const json *value, pattern *out, fata_error *err) {
    const json *regex = json_get(value, "Regex");
    span source = span_from_json(regex ? regex : json_get(value, "String"));
    if (source.length == 0) {
        return FAIL(err, FATA_INVALID, "\"pattern\" needs a \"String\" or \"Regex\" with text");
    }
    source.at = arena_strndup(a, source.at, source.length);
    *out = (pattern){.source = source};
    return regex ? pattern_from_regex(source, out, err) : FATA_OK;
}

void pattern_free(pattern *p) {
    pcre2_code_free(p->regex);
    p->regex = NULL;
}

void pattern_scratch_free(pattern_scratch *scratch) {
    pcre2_match_data_free(scratch->data);
    pcre2_match_context_free(scratch->context);
    *scratch = (pattern_scratch){0};
}

static fata_status search_regex(const pattern *p, pattern_scratch *scratch, span text, size_t from,
                                pattern_match *match, fata_error *err) {
    if (!scratch->data && !scratch->context) {
        scratch->data = pcre2_match_data_create(1, NULL);
        scratch->context = pcre2_match_context_create(NULL);
    }
    if (!scratch->data || !scratch->context) {
        return FAIL(err, FATA_NO_MEMORY, "no memory to match a regex");
    }
    uint64_t limit = BASE_MATCH_LIMIT + MATCH_LIMIT_PER_BYTE * (uint64_t)text.length;
    pcre2_set_match_limit(scratch->context, (uint32_t)MIN(limit, UINT32_MAX));
    /* Checking the text again for each match would be quadratic. */
    int result = pcre2_match(p->regex, (PCRE2_SPTR)text.at, text.length, from, PCRE2_NO_UTF_CHECK,
                             scratch->data, scratch->context);
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
        PCRE2_UCHAR why[128];
        pcre2_get_error_message(result, why, sizeof why);
        return FAIL(err, FATA_UNSUPPORTED, "tokenizer.json: regex \"%.*s\" on this text: %s",
                    SPAN_SHOWN(p->source), (char *)why);
    }
    const size_t *bounds = pcre2_get_ovector_pointer(scratch->data);
    *match = result < 0 ? (pattern_match){0} : (pattern_match){bounds[0], bounds[1], true};
    return FATA_OK;
}

fata_status pattern_next(const pattern *p, pattern_scratch *scratch, span text,
                         pattern_match *match, fata_error *err) {
    size_t from = match->end;
    if (!p->regex) {
        const char *at = memmem(text.at + from, text.length - from, p->source.at, p->source.length);
        size_t start = at ? (size_t)(at - text.at) : 0;
        *match = (pattern_match){start, start + p->source.length, at != NULL};
        return FATA_OK;
    }
    bool follows_match = match->found;
    TRY(search_regex(p, scratch, text, from, match, err));
    if (follows_match && match->found && match->end == from) {
        /* An empty match that touches the last one does not count. */
        match->found = false;
        if (from < text.length) {
            span_next_char(text, &from);
            TRY(search_regex(p, scratch, text, from, match, err));
        }
    }
    return FATA_OK;
}

fata_status pattern_replace(const pattern *p, pattern_scratch *scratch, span text, span replacement,
                            soft_buffer *out, fata_error *err) {
    pattern_match match = {0};
    for (size_t copied = 0;; copied = match.end) {
        TRY(pattern_next(p, scratch, text, &match, err));
        size_t end = match.found ? match.start : text.length;
        TRY(soft_buffer_append(out, span_slice(text, copied, end), err));
        if (!match.found) {
            return FATA_OK;
        }
        TRY(soft_buffer_append(out, replacement, err));
    }
}
