/* Gives arguments the types that their tool's schema asks for. Between tags, the string "75001" and
 * the number 75001 are the same text. */
#ifndef FATA_REPLY_TYPES_H
#define FATA_REPLY_TYPES_H

#include "reply/literal.h"

/* A set of these is 0 if the schema says nothing. */
enum {
    TYPE_STRING = 1,
    TYPE_NUMBER = 2,
    TYPE_BOOLEAN = 4,
    TYPE_NULL = 8,
    TYPE_ARRAY = 16,
    TYPE_OBJECT = 32,
    TYPES_BUT_STRING = 62,
    /* Not a type: the schema is of a kind whose strings a mask puts in JSON's quotes. */
    MASK_QUOTES = 64,
};

/* The types that the schema `parameters` allows under a key. */
int types_of_parameter(const json *parameters, const char *key);
/* Whether a text that begins so may stand for one of the types other than a string. */
bool types_may_fit(int types, span start);
/* Appends the JSON of a text that does, and otherwise returns false. */
bool types_convert(int types, span text, const raw_quotes *quotes, strbuf *out);

#endif
