/* The built-in shapes of `random:` models. */
#ifndef FATA_MODEL_SHAPES_H
#define FATA_MODEL_SHAPES_H

#include "base/strbuf.h"

/* Appends the text of the shape's config.json. Returns false if there is no such shape. */
bool shapes_write_config(const char *name, strbuf *out);
/* Appends the names, with commas between them. */
void shapes_write_names(strbuf *out);

#endif
