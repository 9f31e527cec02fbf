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

void detokenizer_push(detokenizer *d, int32_t id, strbuf *out) {
    if (id < 0 || id >= d->table->count || !d->table->texts[id].at) {
        return;
    }
    span text = d->is_opening ? d->table->opening_texts[id] : d->table->texts[id];
    d->is_opening = false;
    for (size_t i = 0; i < text.length; i++) {
        push_byte(d, text.at[i], out);
    }
}

void detokenizer_finish(detokenizer *d, strbuf *out) {
    if (d->held_count > 0) {
        write_char(d, replacement_char, out);
    }
}

void detokenizer_free(detokenizer *d) {
    free(d);
}
