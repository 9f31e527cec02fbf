/* Values as text, spelled as Python does. */
#ifndef FATA_JINJA_PRINT_H
#define FATA_JINJA_PRINT_H

#include "jinja/value.h"

/* str() and repr(). */
void jinja_print(jinja_run *run, jinja_buffer *to, jinja_value v);
void jinja_print_repr(jinja_run *run, jinja_buffer *to, jinja_value v);
/* str(), which is always a string and keeps the `safe` mark. */
jinja_value jinja_str(jinja_run *run, jinja_value v);

/* The options of json.dumps. */
typedef struct {
    jinja_value indent; /* A string, or none for one line. */
    jinja_value comma, colon;
    bool ascii, sort_keys;
} jinja_json_style;

void jinja_print_json(jinja_run *run, jinja_buffer *to, jinja_value v,
                      const jinja_json_style *style);

#endif
