/* Ends a reply's reasoning once it has spent its budget of tokens, so that an answer follows. A
 * mask then allows only the tokens that close the reasoning, one after the other. */
#ifndef FATA_SERVER_BUDGET_H
#define FATA_SERVER_BUDGET_H

#include "server/params.h"

/* One reply's progress. It starts zeroed. */
typedef struct {
    int32_t spent;  /* Tokens of reasoning. */
    size_t closing; /* How many of the closing tokens have been forced. */
} budget;

/* Gives the request this budget, if it can run out with room for an answer left. */
void budget_prepare(request_params *params, const served_model *s, int32_t tokens);
/* Answers on_mask. `part` is where the reply is. */
bool budget_mask(budget *b, const request_params *params, const served_model *s, fata_part part,
                 uint32_t *allowed);

#endif
