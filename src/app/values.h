/* Types and number parsers for the values of command-line flags and of a request's fields. */
#ifndef FATA_APP_VALUES_H
#define FATA_APP_VALUES_H

#include "fata.h"

/* Optional values, for settings where an explicit 0 differs from leaving the setting out. */
typedef struct {
    bool is_set;
    float value;
} optional_real;

typedef struct {
    bool is_set;
    int32_t value;
} optional_number;

typedef struct {
    bool is_set;
    uint64_t value;
} optional_seed;

/* A growable array, such as the values of a repeated flag. Its owner frees `items`. */
typedef struct {
    void *items;
    size_t count;
} value_list;

bool value_list_add(value_list *list, const void *item, size_t size);

/* Reads the decimal digits that `*text` begins with, and moves past them. Prints nothing. */
bool scan_number(const char **text, int32_t *out);
/* Reads all of `text` as a number, which may be infinite. Prints nothing. */
bool scan_real(const char *text, float *out);

typedef struct {
    int32_t *tokens;
    size_t count;
} token_list;

/* The number of tokens with which both lists begin. */
size_t token_list_common_prefix(token_list a, token_list b);

#endif
