#include "base/strbuf.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"

static char *extend(strbuf *b, size_t added) {
    size_t needed = b->length + added + 1;
    if (needed > b->capacity) {
        b->capacity = 2 * needed;
        b->text = xrealloc(b->text, b->capacity);
    }
    b->length += added;
    b->text[b->length] = '\0';
    return b->text + b->length - added;
}

void strbuf_append(strbuf *b, const char *bytes, size_t length) {
    char *to = extend(b, length);
    if (length) {
        memcpy(to, bytes, length);
    }
}

void strbuf_puts(strbuf *b, const char *text) {
    strbuf_append(b, text, strlen(text));
}

void strbuf_vprintf(strbuf *b, const char *format, va_list args) {
    va_list again;
    va_copy(again, args);
    size_t added = (size_t)vsnprintf(NULL, 0, format, args);
    vsnprintf(extend(b, added), added + 1, format, again);
    va_end(again);
}

void strbuf_printf(strbuf *b, const char *format, ...) {
    va_list args;
    va_start(args, format);
    strbuf_vprintf(b, format, args);
    va_end(args);
}

void strbuf_real(strbuf *b, double value) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    locale_t callers = uselocale(plain);
    char text[32];
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (strtod(text, NULL) == value) {
            break;
        }
    }
    uselocale(callers);
    freelocale(plain);
    strbuf_puts(b, text);
}

void strbuf_truncate(strbuf *b, size_t length) {
    if (length < b->length) {
        b->length = length;
        b->text[length] = '\0';
    }
}

char *strbuf_take(strbuf *b) {
    extend(b, 0);
    char *text = b->text;
    *b = (strbuf){0};
    return text;
}

void strbuf_free(strbuf *b) {
    free(b->text);
    *b = (strbuf){0};
}
