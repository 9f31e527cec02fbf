/* What the readers of one request's replies share. Immutable once opened. */
#ifndef FATA_REPLY_SETUP_H
#define FATA_REPLY_SETUP_H

#include "reply/form.h"
#include "reply/layout.h"

typedef struct {
    fata_reader_options options; /* Only its flags may be used. */
    const tokenizer *tokens;
    const layout *layout;
    json *tools; /* NULL if there are none, and then no call is read. */
    arena arena;
    LIST(span) stops;
    /* Where the prompt leaves off. */
    const region *first_region;
    bool is_first_spelled;
    bool has_reasoned; /* It ends with the end of reasoning, as when thinking is turned off. */
} reader_setup;

/* Borrows the form and the tokenizer. The setup needs closing even after a failure. */
fata_status reader_setup_open(reader_setup *s, const reply_form *form, const tokenizer *tokens,
                              const fata_reader_options *options, fata_error *err);
void reader_setup_close(reader_setup *s);

/* Whether a stop string occurs in the text. */
bool reader_setup_has_stop(const reader_setup *s, span text);
/* The index of one that is a tag, apart from white space around it, and occurs in a delimiter's
 * text; or -1. */
int reader_setup_stop_in(const reader_setup *s, span found);

#endif
