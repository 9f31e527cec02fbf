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

void raw_json_wrap_big_ints(strview text, const char *before, const char *after, buffer *out) {
    const char *copied = text.at;
    for (strview next = next_token(&text); next.length > 0; next = next_token(&text)) {
        if (is_big_int(next)) {
            buffer_add(out, (strview){copied, (size_t)(next.at - copied)});
            fprintf(buffer_stream(out), "%s%.*s%s", before, (int)next.length, next.at, after);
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

static bool is_open_string(strview token) {
    size_t end = 1;
    while (end < token.length && token.at[end] != '"') {
        end += token.at[end] == '\\' ? 2 : 1;
    }
    return *token.at == '"' && end >= token.length;
}

/* What ends the member or the item that `last` is part of. */
static const char *rest_of_item(char before, char last, bool is_in_object) {
    if (is_in_object && last == ',') {
        return "\"\": null";
    }
    if (is_in_object && last == '"' && before != ':') {
        return ": null";
    }
    return is_among(last, ":,") ? "null" : "";
}

void raw_json_void_members(strview start, const char *mark, buffer *out) {
    char closers[MAX_JSON_DEPTH];
    int depth = 0;
    buffer nulls = {0};
    strview before = strview_of("");
    strview last = before;
    for (strview next = next_token(&start); next.length > 0 && depth < MAX_JSON_DEPTH;
         next = next_token(&start)) {
        if (is_among(*next.at, "{[")) {
            closers[depth++] = *next.at == '{' ? '}' : ']';
        } else if (depth > 1 && is_among(*next.at, "}]")) {
            depth--;
        } else if (depth == 1 && *next.at == ':') {
            fprintf(buffer_stream(&nulls), ", %.*s: null", (int)last.length, last.at);
        }
        before = last;
        last = next;
    }
    FILE *stream = buffer_stream(out);
    fputs(depth == 0 ? "{" : is_open_string(last) ? "\"" : "", stream);
    fputs(rest_of_item(*before.at, *last.at, depth > 0 && closers[depth - 1] == '}'), stream);
    bool is_empty = before.length == 0;
    while (depth > 1) {
        fputc(closers[--depth], stream);
    }
    fprintf(stream, "%s%s\"%s\": true", buffer_view(&nulls).at, is_empty ? "" : ", ", mark);
    buffer_close(&nulls);
}
