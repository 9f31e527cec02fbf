/* Reads one tool call, from the end of its opening delimiter, while its text still grows. */
#ifndef FATA_REPLY_CALL_H
#define FATA_REPLY_CALL_H

#include "reply/layout.h"

typedef enum {
    CALL_WAITS,     /* For more text. */
    CALL_READ,      /* It ends at `end`. It is a good call if `is_complete` and it has a `tool`. */
    CALL_MALFORMED, /* The text before `end` is certainly part of it. */
    CALL_CUT_OFF,
} call_status;

typedef struct {
    const region *region;
    const json *tools;
    bool is_constrained; /* A mask keeps it well-formed, so a value may hold any delimiter. */

    /* The results. */
    const json *tool; /* Its {"name", "parameters"}, if the name is known and is a tool's. */
    literal arguments;
    size_t final_bytes; /* Of `arguments.out`. They are whole JSON only once `is_complete`. */
    bool is_complete;
    size_t end;

    bool has_name;
    bool is_in_value; /* In the arguments' object, or in the value between two tags. */
    int types;        /* Those of the present argument. */
    /* For HOLDS_OBJECT. */
    literal object;
    enum { MEMBER_OTHER, MEMBER_NAME, MEMBER_ARGUMENTS } member;
    size_t member_at;       /* In `object.out`: where the member's key ended. */
    strbuf early_arguments; /* Arguments that came before the name, or inside a string. */
    /* For tags: offsets in the text. */
    size_t value_at, written_until;
    bool writes_string;
} call;

/* `tools` is a list as for a chat template. The call borrows it and the region. */
call call_begin(const region *r, match opening, const json *tools, bool is_constrained);
call_status call_advance(call *c, marked_text *t);
void call_free(call *c);

#endif
