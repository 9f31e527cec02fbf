/* Reads the arguments of a call that has each between tags, as plain text, and writes them as JSON.
 * Both functions work as call_advance does. */
#ifndef FATA_REPLY_TAGS_H
#define FATA_REPLY_TAGS_H

#include "reply/call.h"

call_status tags_read(call *c, marked_text *t);
call_status tags_read_pairs(call *c, marked_text *t);

#endif
