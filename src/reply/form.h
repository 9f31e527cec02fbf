/* Finds out how a model writes its replies: from the checkpoint's response_template, or else from
 * how its chat template writes a call, or else from its tokens. */
#ifndef FATA_REPLY_FORM_H
#define FATA_REPLY_FORM_H

#include "tokenizer/chat.h"

/* Immutable. */
typedef struct reply_form reply_form;

/* `chat` and `response_template` may be NULL. The form keeps none of the arguments. */
reply_form *reply_form_new(const tokenizer *tokens, const chat_template *chat,
                           const json *response_template);
void reply_form_free(reply_form *f);

const fata_reply_form *reply_form_spelling(const reply_form *f);
/* The layout of a free reply, or of one that a mask keeps to the spelling. */
const struct layout *reply_form_layout(const reply_form *f, bool is_constrained);

#endif
