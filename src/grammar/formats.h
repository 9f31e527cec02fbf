/* The values of `format` that constrain a string. */
#ifndef FATA_GRAMMAR_FORMATS_H
#define FATA_GRAMMAR_FORMATS_H

/* Returns a pattern whose strings all have the format, or NULL if the name is only an annotation.
 * A pattern may leave out rare spellings, such as a leap second or a quoted name in an address. */
const char *format_pattern(const char *name);

#endif
