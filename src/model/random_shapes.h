/* The built-in shapes of `random:` models. */
#ifndef FATA_MODEL_RANDOM_SHAPES_H
#define FATA_MODEL_RANDOM_SHAPES_H

#include "base/strbuf.h"

/* Appends the text of the shape's config.json. Returns false if there is no such shape. */
bool random_shape_config(const char *name, strbuf *out);
/* Appends the names, with commas between them. */
void random_shape_names(strbuf *out);

#endif
