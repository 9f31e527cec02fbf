/* Checks and mends UTF-8. */
#ifndef FATA_APP_UTF8_H
#define FATA_APP_UTF8_H

#include "app/characters.h"
#include "app/text.h"

bool utf8_is_valid(slice s);
size_t utf8_count(slice s);

/* Writes any bytes as a JSON string, with U+FFFD for what is not UTF-8. */
void put_text(FILE *out, slice s);

#endif
