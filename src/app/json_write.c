#include "app/json_write.h"

#include <math.h>

#include "app/buffer.h"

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

void json_put_text(FILE *out, strview s) {
    buffer repaired = {0};
    if (!utf8_is_valid(s)) {
        while (s.length > 0) {
            bool is_whole;
            size_t length = utf8_first_length(s.at, s.length, &is_whole);
            buffer_add(&repaired, is_whole ? (strview){s.at, length} : strview_of("\xEF\xBF\xBD"));
            s = strview_from(s, length);
        }
        s = buffer_view(&repaired);
    }
    json_put_string(out, s.at, s.length);
    buffer_close(&repaired);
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
