/* The forms in which a model writes a call of a tool. */
#ifndef FATA_SERVER_TOOLS_H
#define FATA_SERVER_TOOLS_H

#include "server/markers.h"

typedef enum {
    CALLS_NONE,
    CALLS_HERMES, /* <tool_call>{"name": ..., "arguments": ...}</tool_call>, as Qwen's too. */
    CALLS_LLAMA,  /* The whole reply is {"name": ..., "parameters": ...}. */
} call_form;

/* The form that the chat template gives a call; CALLS_NONE if it has another, or none. */
call_form tools_find_form(const fata_tokenizer *tokenizer);

#endif
