/* Tracks who wrote each byte of a rendered chat, to prevent the injection of control tokens. For
 * example, "<|im_start|>" becomes its token where the template wrote it, but is encoded as plain
 * text inside a user's message. */
#ifndef FATA_JINJA_ORIGIN_H
#define FATA_JINJA_ORIGIN_H

#include "base/strbuf.h"

/* In order of falling trust. */
typedef enum {
    ORIGIN_TEMPLATE,
    ORIGIN_REPLY, /* An earlier reply, which may hold markers that the model wrote, as <think>. */
    ORIGIN_CALLER
} text_origin;

/* A zeroed struct is empty. */
typedef struct {
    strbuf text;
    strbuf origins; /* A text_origin for each byte of the text. */
} rendered_chat;

static inline void rendered_chat_free(rendered_chat *chat) {
    strbuf_free(&chat->text);
    strbuf_free(&chat->origins);
}

/* The tokens that give a chat its structure. A zeroed struct has none. */
typedef struct {
    /* By token id: the most trusted origin in whose text the token is encoded as plain text, or 0
     * if it is not a control token. The struct's owner frees it. */
    uint8_t *text_from;
    int32_t count;
} control_tokens;

/* Whether token `id` must be encoded as plain text when `origin` wrote it. `control` may be
 * NULL. */
static inline bool control_stays_text(const control_tokens *control, int32_t id,
                                      text_origin origin) {
    return control && id >= 0 && id < control->count && control->text_from[id] &&
           origin >= control->text_from[id];
}

#endif
