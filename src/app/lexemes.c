#include "app/lexemes.h"

#include <ctype.h>

#include "app/fields.h"

static bool is_among(char c, const char *set) {
    return c && strchr(set, c);
}

/* Takes a string, a mark, or a number or word. It is empty at the end. Even when strict, json-c
 * lets a key have single quotes. */
static slice take(slice *rest) {
    slice text = slice_trim_start(*rest);
    size_t end = text.length > 0;
    if (end && is_among(*text.at, "\"'")) {
        while (end < text.length && text.at[end] != *text.at) {
            end += text.at[end] == '\\' ? 2 : 1;
        }
        end = end < text.length ? end + 1 : text.length;
    } else if (end && !is_among(*text.at, "{}[]:,")) {
        while (end < text.length && !is_among(text.at[end], "{}[]:, \n\r\t")) {
            end++;
        }
    }
    *rest = slice_from(text, end);
    return (slice){text.at, end};
}

static slice unquote(slice key) {
    return key.length < 2 ? key : (slice){key.at + 1, key.length - 2};
}

/* Without its sign and leading zeros. Empty for what is no integer. */
static slice digits_of(slice lexeme) {
    slice digits = slice_from(lexeme, *lexeme.at == '-');
    for (size_t i = 0; i < digits.length; i++) {
        if (!isdigit((unsigned char)digits.at[i])) {
            return slice_of("");
        }
    }
    while (digits.length > 1 && *digits.at == '0') {
        digits = slice_from(digits, 1);
    }
    return digits;
}

static bool is_wide(slice lexeme) {
    slice most = slice_of(*lexeme.at == '-' ? "9223372036854775808" : "18446744073709551615");
    slice digits = digits_of(lexeme);
    return digits.length == most.length ? memcmp(digits.at, most.at, most.length) > 0
                                        : digits.length > most.length;
}

/* A place in an object, or else in an array. */
typedef struct {
    slice key;
    size_t index;
} place;

static void put_path(const place *places, int depth, buffer *path) {
    for (int i = 0; i < depth; i++) {
        if (places[i].key.at) {
            text_add(path, slice_of(i ? "." : ""));
            text_add(path, unquote(places[i].key));
        } else {
            fprintf(text_stream(path), "[%zu]", places[i].index);
        }
    }
}

bool lexemes_find_wide(slice text, buffer *path) {
    place places[MAX_JSON_DEPTH + 1];
    int depth = 0;
    slice before = {0};
    for (slice next = take(&text); next.length > 0 && depth <= MAX_JSON_DEPTH; next = take(&text)) {
        if (is_among(*next.at, "{[")) {
            places[depth++] = (place){0};
        } else if (depth == 0) {
            return false;
        } else if (is_among(*next.at, "}]")) {
            depth--;
        } else if (*next.at == ',') {
            places[depth - 1].index++;
        } else if (*next.at == ':') {
            places[depth - 1].key = before;
        } else if (is_wide(next)) {
            put_path(places, depth, path);
            return true;
        }
        before = next;
    }
    return false;
}

void lexemes_zero_wide(slice text, buffer *out) {
    const char *copied = text.at;
    for (slice next = take(&text); next.length > 0; next = take(&text)) {
        text_add(out, (slice){copied, (size_t)(next.at - copied)});
        text_add(out, is_wide(next) ? slice_of("0") : next);
        copied = text.at;
    }
}

/* Of keys that repeat, the last counts, as in json-c. */
slice lexemes_member(slice object, const char *key) {
    slice found = slice_of("");
    slice before = found;
    const char *start = NULL;
    int depth = 0;
    for (slice next = take(&object); next.length > 0; next = take(&object)) {
        if (depth == 1 && *next.at == ':') {
            slice name = unquote(before);
            bool is_it = slice_equals(name, slice_of(key));
            start = is_it ? slice_trim_start(object).at : NULL;
        } else if (depth == 1 && start && is_among(*next.at, ",}")) {
            found = slice_trim_end((slice){start, (size_t)(next.at - start)});
        }
        depth += is_among(*next.at, "{[") - is_among(*next.at, "}]");
        before = next;
    }
    return found;
}

/* json-c lets a string hold control characters. */
static void copy_string(slice string, buffer *out) {
    slice inside = unquote(string);
    fputc('"', text_stream(out));
    for (size_t i = 0; i < inside.length; i++) {
        unsigned char c = (unsigned char)inside.at[i];
        if (c < ' ' || c == '"') {
            fprintf(out->stream, "\\u%04x", c);
        } else {
            size_t length = c == '\\' && i + 1 < inside.length ? 2 : 1;
            text_add(out, (slice){inside.at + i, length});
            i += length - 1;
        }
    }
    fputc('"', out->stream);
}

void lexemes_copy(slice value, buffer *out) {
    const char *copied = value.at;
    for (slice next = take(&value); next.length > 0; next = take(&value)) {
        text_add(out, slice_of(next.at > copied ? " " : ""));
        copied = value.at;
        if (is_among(*next.at, "\"'")) {
            copy_string(next, out);
        } else if (digits_of(next).length > 0) {
            text_add(out, slice_of(*next.at == '-' ? "-" : ""));
            text_add(out, digits_of(next));
        } else {
            text_add(out, next);
        }
    }
}
