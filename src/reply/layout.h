/* A layout tells the reader how a reply is divided. It is a list of regions, each between an
 * opening and a closing delimiter, and a rule for the text outside them. families.c has the
 * built-in ones, and response_template.c makes one from a checkpoint's own description. */
#ifndef FATA_REPLY_LAYOUT_H
#define FATA_REPLY_LAYOUT_H

#include "reply/literal.h"

typedef enum {
    HOLDS_CONTENT,
    HOLDS_REASONING,
    HOLDS_NOTHING, /* Its text is dropped. */
    /* The rest are calls. */
    HOLDS_OBJECT,    /* An object with the name and the arguments. */
    HOLDS_ARGUMENTS, /* An object, or Python's keyword arguments. OPEN has the name. */
    HOLDS_TAGS,      /* Any number of KEY, value, VALUE_END; then END. */
    HOLDS_PAIRS,     /* Text up to END, in which each PAIR is an argument. It cannot stream. */
} region_kind;

typedef enum {
    OPEN,
    CLOSE,
    NEXT, /* Opens a further call before CLOSE. */
    KEY,  /* Its group "value", if it has one, says whether a string follows. */
    VALUE_END,
    END,   /* Ends a call's arguments. */
    STRAY, /* Inside a value, it shows that VALUE_END is missing. */
    PAIR,
    QUOTE_OPEN,
    QUOTE_CLOSE,
    DELIMITERS
} delimiter_role;

typedef enum {
    TRIM_AT_DELIMITERS, /* The reply's two ends keep their white space. */
    TRIM_ENDS,
    TRIM_NOTHING
} trimming;

typedef struct {
    region_kind kind;
    /* The delimiters' patterns, by role or by name. NULL for one that it lacks. */
    union {
        const char *patterns[DELIMITERS];
        struct {
            const char *open, *close, *next, *key, *value_end, *end, *stray, *pair;
            const char *quote_open, *quote_close;
        };
    };
    bool leads;             /* It opens only before any content. */
    bool may_be_spelled;    /* If OPEN is spelled, CLOSE may be too. */
    trimming trim;          /* Of text, or of a call's values: there TRIM_ENDS or none. */
    const char *join;       /* Goes between two stretches of its text, or NULL. */
    const char *name_group; /* The default is "name". */
    /* In HOLDS_OBJECT. The defaults are "name", and "arguments" or "parameters". */
    const char *name_key, *arguments_key;
    bool skips_text;    /* Other text between tags is no fault. */
    bool parses_values; /* A value that reads as JSON is that, unless it must be a string. */
    bool merges_keys;   /* The values of a repeated key become a list. */
} region_spec;

typedef struct {
    region_spec spec;
    delimiter delimiters[QUOTE_OPEN];
    raw_quotes quotes;
} region;

static inline bool region_is_call(const region *r) {
    return r->spec.kind >= HOLDS_OBJECT;
}

/* Whether the region began with no token, so that it may end with none. */
static inline bool region_is_spelled(const region *r, const marked_text *t, match opening) {
    return r->spec.may_be_spelled && !marked_has_marker(t, opening.start, opening.end);
}

/* A zeroed one leaves all text as content. Immutable once built. */
typedef struct layout {
    arena arena;
    LIST(region) regions; /* Of two that open with the same text, the first is taken. */
    region outside;       /* Its CLOSE is dropped wherever it occurs. */
    delimiter anchor;     /* In a prompt, the reply's own turn follows the last match. */
    marker_list markers;  /* Those of all delimiters. */
} layout;

/* The spec's strings must outlive the layout. One with no OPEN describes the text outside. */
fata_status layout_add(layout *l, const tokenizer *tokens, const region_spec *spec,
                       fata_error *err);
fata_status layout_set_anchor(layout *l, const tokenizer *tokens, const char *pattern,
                              fata_error *err);
/* Leaves it zeroed. */
void layout_free(layout *l);

bool layout_has_calls(const layout *l);
/* NULL if the token is no marker. */
const marker *layout_marker(const layout *l, int32_t token);

#endif
