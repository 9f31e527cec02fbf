/* Writes JSON values. LC_NUMERIC stays "C", so printf's numbers are JSON's. */
#ifndef FATA_APP_JSON_WRITE_H
#define FATA_APP_JSON_WRITE_H

#include <stdint.h>
#include <stdio.h>

#include "app/text.h"

/* Writes a quoted string. `text` must be valid UTF-8. */
void json_put_string(FILE *out, const char *text, size_t length);
/* Writes any bytes as a quoted string, with U+FFFD in place of what is not UTF-8. */
void json_put_text(FILE *out, strview s);
/* JSON has no infinity or NaN, so those are null. */
void json_put_number(FILE *out, double value);
void json_put_ids(FILE *out, const int32_t *ids, size_t count);

#endif
