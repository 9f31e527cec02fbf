/* Streams tokens' bytes as valid UTF-8. As Unicode recommends, the longest run that could have
 * begun a character becomes one U+FFFD. */
#include <stdlib.h>

#include "tokenizer/internal.h"
#include "tokenizer/tokenizer.h"

static const span replacement_char = {"\xEF\xBF\xBD", 3};

struct detokenizer {
    const decode_table *table;
    bool is_opening;
    int64_t strips_left;
    char held[4];
    size_t held_count;
};

detokenizer *detokenizer_new(const tokenizer *t, bool continues) {
    detokenizer *d = xcalloc(1, sizeof *d);
    d->table = &t->decoder;
    d->is_opening = !continues;
    d->strips_left = continues ? 0 : t->decoder.strip_count;
    return d;
}

/* 0 when no character begins with this byte. */
static size_t length_from_lead(unsigned char lead) {
    if (lead < 0x80) {
        return 1;
    }
    return lead < 0xC2 || lead > 0xF4 ? 0 : 2U + (lead >= 0xE0) + (lead >= 0xF0);
}

static bool continues_held(const detokenizer *d, unsigned char byte) {
    /* The second byte rules out overlong forms, surrogates and values past U+10FFFF. */
    int lead = d->held_count == 1 ? (unsigned char)d->held[0] : 0;
    int least = 0x80 + 0x20 * (lead == 0xE0) + 0x10 * (lead == 0xF0);
    int most = 0xBF - 0x20 * (lead == 0xED) - 0x30 * (lead == 0xF4);
    return byte >= least && byte <= most;
}

static void write_char(detokenizer *d, span character, strbuf *out) {
    if (d->strips_left > 0 && span_starts_with(character, d->table->strip)) {
        d->strips_left--;
    } else {
        d->strips_left = 0;
        strbuf_append(out, character.at, character.length);
    }
    d->held_count = 0;
}

static void push_byte(detokenizer *d, char byte, strbuf *out) {
    if (d->held_count > 0 && !continues_held(d, (unsigned char)byte)) {
        write_char(d, replacement_char, out);
    }
    d->held[d->held_count++] = byte;
    size_t length = length_from_lead((unsigned char)d->held[0]);
    if (length == 0) {
        write_char(d, replacement_char, out);
    } else if (length == d->held_count) {
        write_char(d, (span){d->held, length}, out);
    }
}

static void push_text(detokenizer *d, span text, strbuf *out) {
    d->is_opening = false;
    for (size_t i = 0; i < text.length; i++) {
        push_byte(d, text.at[i], out);
    }
}

void detokenizer_push(detokenizer *d, int32_t id, strbuf *out) {
    if (id < 0 || id >= d->table->count || !d->table->texts[id].at) {
        return;
    }
    push_text(d, d->is_opening ? d->table->opening_texts[id] : d->table->texts[id], out);
}

void detokenizer_finish(detokenizer *d, strbuf *out) {
    if (d->held_count > 0) {
        write_char(d, replacement_char, out);
    }
}

void detokenizer_free(detokenizer *d) {
    free(d);
}

/* NULL if the id is that of no special token. */
static const added_token *find_special(const tokenizer *t, int32_t id) {
    if (id < 0 || id >= t->decoder.count || t->decoder.texts[id].at) {
        return NULL;
    }
    for (int i = 0; i < t->added.tokens.count; i++) {
        if (t->added.tokens.at[i].id == id) {
            return &t->added.tokens.at[i];
        }
    }
    return NULL;
}

void tokenizer_decode(const tokenizer *t, const int32_t *ids, size_t count, bool with_special,
                      strbuf *out) {
    detokenizer *d = detokenizer_new(t, false);
    for (size_t i = 0; i < count; i++) {
        const added_token *special = with_special ? find_special(t, ids[i]) : NULL;
        if (special) {
            span text = special->text;
            push_text(d, span_slice(text, special->prefix_bytes, text.length), out);
        } else {
            detokenizer_push(d, ids[i], out);
        }
    }
    detokenizer_finish(d, out);
    detokenizer_free(d);
}
