/* Markers are the tags that a model writes around its reasoning and its tool calls. A marker may be
 * a token of its own, which has no text if it is a special token. Or it may be "spelled": written
 * out with ordinary tokens, such as "<", "think" and ">". */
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

/* The token of each marker, or NO_MARKER_TOKEN. */
typedef struct {
    int32_t ids[MARKS];
} marker_tokens;

const char *marker_text(marker m);
marker_tokens markers_find(const fata_tokenizer *tokenizer);
/* Returns the marker that the token stands for, or MARKS if it is none. */
marker marker_of(const marker_tokens *tokens, int32_t token);
/* As detokenize, but a marker's text is written even if its token is special. */
void detokenize_with_markers(const fata_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                             buffer *out);

typedef enum {
    CALLS_NONE,
    CALLS_HERMES, /* <tool_call>{"name": ..., "arguments": ...}</tool_call>, also Qwen's. */
    CALLS_LLAMA,  /* The whole reply is {"name": ..., "parameters": ...}. */
} tool_call_format;

/* Renders a sample call with the chat template to find its format. Returns CALLS_NONE if the format
 * is unknown or the template has no tools. */
tool_call_format detect_tool_call_format(const fata_tokenizer *tokenizer);

#endif
