/* The grammar of a whole reply, in the model's own form: its reasoning, which stays free, and then
 * its content or its tool calls. */
#ifndef FATA_CONSTRAINTS_REPLY_H
#define FATA_CONSTRAINTS_REPLY_H

#include "app/grammar.h"
#include "app/json_read.h"
#include "fata.h"

typedef struct {
    const fata_tokenizer *tokenizer;
    rule content; /* NOTHING for any text. */
    /* Its `tools` are in OpenAI's form. It is NULL if the model may call none. */
    fields *request;
    const char *named_tool; /* The only one that may be called, or NULL. */
    bool needs_call;        /* Every tool's schema is then enforced, and not only a strict one's. */
    bool one_call;
    fata_part first_part; /* Where the prompt leaves off. */
    bool may_reason;      /* From FATA_PART_START. */
} reply_demands;

/* Whether the model was trained to reason, which shows in a token of its own for <think> or its
 * like. */
bool reply_model_reasons(const fata_tokenizer *tokenizer);
/* Whether the grammar has calls only in place of content, and never after it: the reader's
 * `calls_first`. */
bool reply_has_calls_first(const reply_demands *d);
/* Sets `error` if a demand cannot be met. */
rule reply_compile(grammar *g, const reply_demands *d, api_error *error);
/* Opens the reader of the replies, and finishes their grammar if the demands need one. It fills in
 * `first_part`, and those of the options that follow from the demands. */
bool reply_prepare(grammar *g, reply_demands *d, fata_reader_options options, fata_reader **reader,
                   api_error *error);

#endif
