#include "app/json.h"

#include <math.h>

void json_put_string(FILE *out, const char *text, size_t length) {
    fputc('"', out);
    for (size_t i = 0; i < length; i++) {
        unsigned char c = (unsigned char)text[i];
        if (c == '"' || c == '\\') {
            fprintf(out, "\\%c", c);
        } else if (c == '\n') {
            fputs("\\n", out);
        } else if (c < ' ') {
            fprintf(out, "\\u%04x", c);
        } else {
            fputc(c, out);
        }
    }
    fputc('"', out);
}

void json_put_number(FILE *out, double value) {
    if (isfinite(value)) {
        fprintf(out, "%.9g", value);
    } else {
        fputs("null", out);
    }
}

void json_put_ids(FILE *out, const int32_t *ids, size_t count) {
    fputc('[', out);
    for (size_t i = 0; i < count; i++) {
        fprintf(out, "%s%d", i ? ", " : "", ids[i]);
    }
    fputc(']', out);
}
