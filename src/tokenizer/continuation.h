/* continue_final_message of transformers: the prompt ends right after the last message's content,
 * so that the reply goes on with it. A template may trim or rewrite that content, so its end is
 * found by a sentinel. */
#ifndef FATA_TOKENIZER_CONTINUATION_H
#define FATA_TOKENIZER_CONTINUATION_H

#include "base/json.h"
#include "jinja/origin.h"

/* Appends the sentinel to the text of the last of `messages`. */
fata_status continuation_mark(json *messages, fata_error *err);
/* Cuts the rendered chat off at the sentinel. */
fata_status continuation_cut(rendered_chat *chat, fata_error *err);

#endif
