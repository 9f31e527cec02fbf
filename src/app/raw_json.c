#include "app/raw_json.h"

#include <ctype.h>

static bool is_among(char c, const char *set) {
    return c && strchr(set, c);
}

/* Removes the next token from `rest` and returns it: a string, a punctuation mark, a number or a
 * word. The token is empty at the end. Even in strict mode, json-c accepts keys in single
 * quotes. */
static strview next_token(strview *rest) {
    strview text = strview_trim_start(*rest);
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
    *rest = strview_from(text, end);
    return (strview){text.at, end};
}

static strview unquote(strview key) {
    return key.length < 2 ? key : (strview){key.at + 1, key.length - 2};
}

/* Returns an integer's digits without its sign and leading zeros, or nothing for any other
 * token. */
static strview digits_of(strview token) {
    strview digits = strview_from(token, *token.at == '-');
    for (size_t i = 0; i < digits.length; i++) {
        if (!isdigit((unsigned char)digits.at[i])) {
            return strview_of("");
        }
    }
    while (digits.length > 1 && *digits.at == '0') {
        digits = strview_from(digits, 1);
    }
    return digits;
}

static bool is_big_int(strview token) {
    strview max = strview_of(*token.at == '-' ? "9223372036854775808" : "18446744073709551615");
    strview digits = digits_of(token);
    return digits.length == max.length ? memcmp(digits.at, max.at, max.length) > 0
                                       : digits.length > max.length;
}

/* One level of a path: a key of an object or, if `key.at` is NULL, an index of an array. */
typedef struct {
    strview key;
    size_t index;
} path_part;

static void put_path(const path_part *parts, int depth, buffer *path) {
    for (int i = 0; i < depth; i++) {
        if (parts[i].key.at) {
            buffer_add(path, strview_of(i ? "." : ""));
            buffer_add(path, unquote(parts[i].key));
        } else {
            fprintf(buffer_stream(path), "[%zu]", parts[i].index);
        }
    }
}

bool raw_json_find_big_int(strview text, buffer *path) {
    path_part parts[MAX_JSON_DEPTH + 1];
    int depth = 0;
    strview before = {0};
    for (strview next = next_token(&text); next.length > 0 && depth <= MAX_JSON_DEPTH;
         next = next_token(&text)) {
        if (is_among(*next.at, "{[")) {
            parts[depth++] = (path_part){0};
        } else if (depth == 0) {
            return false;
        } else if (is_among(*next.at, "}]")) {
            depth--;
        } else if (*next.at == ',') {
            parts[depth - 1].index++;
        } else if (*next.at == ':') {
            parts[depth - 1].key = before;
        } else if (is_big_int(next)) {
            put_path(parts, depth, path);
            return true;
        }
        before = next;
    }
    return false;
}

void raw_json_zero_big_ints(strview text, buffer *out) {
    const char *copied = text.at;
    for (strview next = next_token(&text); next.length > 0; next = next_token(&text)) {
        buffer_add(out, (strview){copied, (size_t)(next.at - copied)});
        buffer_add(out, is_big_int(next) ? strview_of("0") : next);
        copied = text.at;
    }
}

void raw_json_quote_big_ints(strview text, buffer *out) {
    const char *copied = text.at;
    for (strview next = next_token(&text); next.length > 0; next = next_token(&text)) {
        if (is_big_int(next)) {
            buffer_add(out, (strview){copied, (size_t)(next.at - copied)});
            fprintf(buffer_stream(out), "\"%.*s\"", (int)next.length, next.at);
            copied = text.at;
        }
    }
    buffer_add(out, (strview){copied, (size_t)(text.at - copied)});
}

/* If a key repeats, its last value counts, as in json-c. */
strview raw_json_member(strview object, const char *key) {
    strview found = strview_of("");
    strview before = found;
    const char *start = NULL;
    int depth = 0;
    for (strview next = next_token(&object); next.length > 0; next = next_token(&object)) {
        if (depth == 1 && *next.at == ':') {
            strview name = unquote(before);
            bool is_it = strview_equals(name, strview_of(key));
            start = is_it ? strview_trim_start(object).at : NULL;
        } else if (depth == 1 && start && is_among(*next.at, ",}")) {
            found = strview_trim_end((strview){start, (size_t)(next.at - start)});
        }
        depth += is_among(*next.at, "{[") - is_among(*next.at, "}]");
        before = next;
    }
    return found;
}

/* json-c accepts raw control characters in a string, so they are escaped here. */
static void copy_string(strview string, buffer *out) {
    strview inside = unquote(string);
    fputc('"', buffer_stream(out));
    for (size_t i = 0; i < inside.length; i++) {
        unsigned char c = (unsigned char)inside.at[i];
        if (c < ' ' || c == '"') {
            fprintf(out->stream, "\\u%04x", c);
        } else {
            size_t length = c == '\\' && i + 1 < inside.length ? 2 : 1;
            buffer_add(out, (strview){inside.at + i, length});
            i += length - 1;
        }
    }
    fputc('"', out->stream);
}

void raw_json_copy(strview value, buffer *out) {
    const char *copied = value.at;
    for (strview next = next_token(&value); next.length > 0; next = next_token(&value)) {
        buffer_add(out, strview_of(next.at > copied ? " " : ""));
        copied = value.at;
        if (is_among(*next.at, "\"'")) {
            copy_string(next, out);
        } else if (digits_of(next).length > 0) {
            buffer_add(out, strview_of(*next.at == '-' ? "-" : ""));
            buffer_add(out, digits_of(next));
        } else {
            buffer_add(out, next);
        }
    }
}
