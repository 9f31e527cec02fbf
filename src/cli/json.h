/* Writes JSON values. The program stays in the C locale, so printf's numbers are JSON's. */
#ifndef FATA_CLI_JSON_H
#define FATA_CLI_JSON_H

#include <stdint.h>
#include <stdio.h>

/* `text` is UTF-8. */
void json_put_string(FILE *out, const char *text, size_t length);
void json_put_ids(FILE *out, const int32_t *ids, size_t count);

#endif
