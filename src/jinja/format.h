/* Python's two kinds of format string. */
#ifndef FATA_JINJA_FORMAT_H
#define FATA_JINJA_FORMAT_H

#include "jinja/value.h"

/* `format % operand`, with %s, %r, %d, %i, %f, %e and %g, keys, flags, width and precision. */
jinja_value jinja_format_percent(jinja_run *run, jinja_value format, jinja_value operand);
/* `format.format(*positional, **keywords)`, with {}, {0} and {name}. */
jinja_value jinja_format_braces(jinja_run *run, jinja_value format, jinja_value positional,
                                jinja_value keywords);

#endif
