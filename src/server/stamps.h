/* Ids and times. */
#ifndef FATA_SERVER_STAMPS_H
#define FATA_SERVER_STAMPS_H

#include <stdint.h>
#include <stdio.h>

enum { ID_BYTES = 25 };

/* Hexadecimal digits that no other id has. */
void random_id(char id[ID_BYTES]);
/* Of a clock that never goes back. */
double now_seconds(void);
/* The date and time in UTC, as RFC 3339 has them. */
void put_date(FILE *out, int64_t unix_seconds);

#endif
