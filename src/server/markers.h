/* What a model writes around its reasoning and its calls of tools. A marker may be a token of its
 * own, which has no text if it is special; or be spelled with ordinary tokens. */
#ifndef FATA_SERVER_MARKERS_H
#define FATA_SERVER_MARKERS_H

#include "app/text.h"

#define THINK_BEGIN "<think>"
#define THINK_END "</think>"
#define CALL_BEGIN "<tool_call>"
#define CALL_END "</tool_call>"

typedef enum { MARK_THINK_BEGIN, MARK_THINK_END, MARK_CALL_BEGIN, MARK_CALL_END, MARKS } marker;

enum { NO_MARKER_TOKEN = -1 };

typedef struct {
    int32_t ids[MARKS];
} marker_tokens;

const char *marker_text(marker m);
marker_tokens markers_find(const fata_tokenizer *tokenizer);
/* MARKS if the token is none. */
marker marker_of(const marker_tokens *tokens, int32_t token);
/* As tokens_spell, but a marker has its text even if it is special. */
void markers_spell(const fata_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                   buffer *out);

#endif
