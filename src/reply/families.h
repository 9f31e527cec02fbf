/* The table of the forms in which model families write their reasoning and their tool calls. */
#ifndef FATA_REPLY_FAMILIES_H
#define FATA_REPLY_FAMILIES_H

#include "reply/layout.h"

enum { MAX_FAMILY_REGIONS = 4 };

typedef struct {
    fata_reply_form spelling; /* How a mask makes the model write. */
    /* A chat template has this form if it writes a call of probe(x=1) with this in it, apart from
     * white space. */
    const char *sign;
    /* Failing that, a tokenizer has it if this is an added token. May be NULL. */
    const char *token;
    /* The template is given the tools even if it does not show them. */
    bool always_takes_tools;
    const region_spec
        *regions[MAX_FAMILY_REGIONS]; /* The reader takes more than the mask writes. */
} family;

/* NULL past the last. The first is Hermes. */
const family *family_at(int index);

/* <think> and </think>. */
extern const region_spec think_region;

#endif
