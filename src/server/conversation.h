/* Turns a chat request, with its tools and its response format, into a prompt, a grammar and the
 * configuration of the output parser. */
#ifndef FATA_SERVER_CONVERSATION_H
#define FATA_SERVER_CONVERSATION_H

#include "server/params.h"

typedef enum { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED } tool_choice;
typedef enum { FORMAT_TEXT, FORMAT_OBJECT, FORMAT_SCHEMA } reply_format;
typedef enum { THINK_DEFAULT, THINK_YES, THINK_NO } thinking;

/* The options of a chat that each API names in its own way. All pointers are borrowed. */
typedef struct {
    tool_choice tool_choice;
    const char *named_tool; /* The only one that may be called, or NULL. */
    bool one_call;
    bool continues; /* If the last message is the assistant's, the reply continues it. */
    reply_format format;
    fields schema;
    thinking thinking;
    json *variables;    /* The template's extra variables (chat_template_kwargs), or NULL. */
    token_list context; /* Ollama's `context`: the tokens of earlier turns. */
} conversation;

/* Reads the request's `messages` and `tools`, refuses each unread key that is not in `ignored`, and
 * adds the prompt to `params`. */
bool conversation_read(request_params *params, const served_model *s, conversation *c,
                       fields *request, const ignored_key *ignored);
/* For a prompt without a chat template: only compiles the response format to a grammar. */
bool conversation_constrain(request_params *params, conversation *c, api_error *error);

#endif
