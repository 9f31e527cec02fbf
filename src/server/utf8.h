/* Checks and mends UTF-8. */
#ifndef FATA_SERVER_UTF8_H
#define FATA_SERVER_UTF8_H

#include "server/text.h"

enum { UTF8_BETWEEN, UTF8_INVALID = -1 };

/* The state of a decoder after one more byte. It begins as UTF8_BETWEEN. */
int utf8_step(int state, unsigned char byte);
bool utf8_is_valid(slice s);
size_t utf8_count(slice s);

/* Writes any bytes as a JSON string, with U+FFFD for what is not UTF-8. */
void put_text(FILE *out, slice s);

#endif
