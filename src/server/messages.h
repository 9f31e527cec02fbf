/* Converts the messages of any API to the form that Hugging Face's chat templates expect. */
#ifndef FATA_SERVER_MESSAGES_H
#define FATA_SERVER_MESSAGES_H

#include "app/json_read.h"

/* Reads the request's `messages` into a new array. `inlines_tools` is for a template without
 * support for tools: `tools` (which may be NULL), the calls and their results are then written into
 * the messages as plain text. */
json *messages_read(fields *request, bool inlines_tools, json *tools);

/* Appends a message, and returns it. */
json *messages_add(json *messages, const char *role, strview content);

#endif
