/* What a chat template can show, found by rendering small chats with it. A template that meets
 * something else may fail, but may also leave it out in silence. */
#ifndef FATA_CHAT_TRAITS_H
#define FATA_CHAT_TRAITS_H

#include "fata.h"

typedef enum {
    EFFORT_DEFAULT,
    EFFORT_NONE,
    EFFORT_MINIMAL,
    EFFORT_LOW,
    EFFORT_MEDIUM,
    EFFORT_HIGH,
    EFFORT_XHIGH,
    EFFORT_MAX,
    EFFORTS
} reasoning_effort;

/* The words from EFFORT_NONE on, and then NULL. */
extern const char *const effort_names[EFFORTS];

static inline const char *effort_name(reasoning_effort effort) {
    return effort_names[effort - EFFORT_NONE];
}

typedef struct {
    bool shows_system;       /* As the first message. */
    bool shows_lone_system;  /* As the only one. */
    bool shows_late_system;  /* Anywhere else. */
    bool shows_stray_result; /* One that answers no call. */
    bool one_call_a_message;
    const char *reasoning_key; /* Where it looks for an earlier reply's reasoning. */
    bool takes_effort[EFFORTS];
} template_traits;

/* The first finds all but `takes_effort`. */
template_traits traits_find(const fata_tokenizer *tokenizer);
void traits_find_efforts(template_traits *t, const fata_tokenizer *tokenizer);

/* Returns the nearest effort that the template takes, or EFFORT_DEFAULT if there is none. Only
 * EFFORT_NONE itself leads to EFFORT_NONE. */
reasoning_effort traits_nearest_effort(const template_traits *t, reasoning_effort asked);

#endif
