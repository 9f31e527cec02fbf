/* Anthropic's Messages API. */
#ifndef FATA_SERVER_ANTHROPIC_ANTHROPIC_H
#define FATA_SERVER_ANTHROPIC_ANTHROPIC_H

#include "server/response.h"

extern const endpoint anthropic_messages, anthropic_count;

/* It leaves an empty block_list as the params' state. */
bool anthropic_read(request_params *params, const served_model *s, fields *request);

#endif
