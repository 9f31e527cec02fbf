/* Checked decoding of UTF-8, through utf8proc. */
#ifndef FATA_BASE_UTF8_H
#define FATA_BASE_UTF8_H

#include <stddef.h>
#include <stdint.h>

/* Reads the character that begins `bytes` into `*c`, and returns its length in bytes. Returns 0 if
 * no valid character begins there. */
size_t utf8_decode(const char *bytes, size_t length, int32_t *c);

/* The two letters of a character's general category, such as "Lu". */
const char *utf8_category(int32_t c);

#endif
