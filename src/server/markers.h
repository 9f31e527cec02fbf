/* What a model writes around its reasoning and its calls of tools. A marker may be a token of its
 * own, which has no text if it is special; or be spelled with ordinary tokens. */
#ifndef FATA_SERVER_MARKERS_H
#define FATA_SERVER_MARKERS_H

#include "app/buffer.h"
#include "fata.h"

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
/* As detokenize, but a marker has its text even if it is special. */
void detokenize_with_markers(const fata_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                             buffer *out);

typedef enum {
    CALLS_NONE,
    CALLS_HERMES, /* <tool_call>{"name": ..., "arguments": ...}</tool_call>, as Qwen's too. */
    CALLS_LLAMA,  /* The whole reply is {"name": ..., "parameters": ...}. */
} tool_call_format;

/* The form that the chat template gives a call; CALLS_NONE if it has another, or none. */
tool_call_format detect_tool_call_format(const fata_tokenizer *tokenizer);

#endif
