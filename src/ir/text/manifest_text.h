/* The text of a manifest, which docs/manifest.md describes. A module's lines are those of a
 * program, with symbols in its shapes, and with a binding or a kind at the end of a declaration. */
#ifndef FATA_IR_TEXT_MANIFEST_TEXT_H
#define FATA_IR_TEXT_MANIFEST_TEXT_H

#include "ir/manifest.h"

enum { MANIFEST_VERSION = 1 };

extern const char *const weight_kind_names[WEIGHT_KIND_COUNT];
extern const char *const excerpt_kind_names[EXCERPT_KIND_COUNT];
extern const char *const state_kind_names[STATE_KIND_COUNT];
extern const char *const phase_kind_names[PHASE_KIND_COUNT];

void manifest_print(const manifest *m, strbuf *out);
/* `text` need not end in NUL. The manifest lives in `a`, and has passed manifest_check. After a
 * failure, the message starts with the line and column. */
fata_status manifest_parse(const char *text, size_t length, arena *a, manifest *out,
                           fata_error *err);

#endif
