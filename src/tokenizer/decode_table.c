/* A decoder is accepted only if its operations come in an order that can be streamed: rewrites of
 * single tokens, then their conversion to bytes, then a strip of the text's start. */
#include "tokenizer/decode_table.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

typedef enum { PHASE_TOKENS, PHASE_BYTES, PHASE_FUSED, PHASE_STRIPPED } decoder_phase;

typedef struct {
    pattern pattern;
    span replacement, opening_replacement;
} rewrite;

typedef struct {
    decode_table *table;
    decoder_phase phase;
    rewrite rewrites[COMPONENT_OP_LIMIT];
    int rewrite_count;
    bool byte_level, byte_fallback;
    bool joins_with_spaces; /* What Hugging Face does when there is no decoder. */
    bool opening_differs;
    int byte_of_char[BYTE_CHAR_LIMIT]; /* -1 outside the byte-level alphabet. */
    soft_buffer texts[2];
    pattern_scratch scratch;
} decoder;

static fata_status advance(decoder *d, decoder_phase latest, decoder_phase next, fata_error *err) {
    if (d->phase > latest) {
        return FAIL(err, FATA_UNSUPPORTED, "not supported after an operation that joins tokens");
    }
    d->phase = MAX(d->phase, next);
    return FATA_OK;
}

static fata_status read_replace(void *component, arena *a, const json *op, fata_error *err) {
    decoder *d = component;
    rewrite *r = &d->rewrites[d->rewrite_count++];
    TRY(pattern_from_json(a, json_get(op, "pattern"), &r->pattern, err));
    TRY(component_string(a, op, "content", &r->replacement, err));
    r->opening_replacement = r->replacement;
    return advance(d, PHASE_TOKENS, PHASE_TOKENS, err);
}

static fata_status read_metaspace(void *component, arena *a, const json *op, fata_error *err) {
    decoder *d = component;
    rewrite *r = &d->rewrites[d->rewrite_count++];
    prepend_scheme scheme = PREPEND_NEVER;
    TRY(component_metaspace(a, op, &r->pattern.source, &scheme, err));
    r->replacement = span_of(" ");
    r->opening_replacement = span_of(scheme == PREPEND_NEVER ? " " : "");
    d->opening_differs = true;
    return advance(d, PHASE_TOKENS, PHASE_TOKENS, err);
}

static fata_status read_byte_level(void *component, arena *a, const json *op, fata_error *err) {
    (void)a, (void)op;
    decoder *d = component;
    d->byte_level = true;
    memset(d->byte_of_char, -1, sizeof d->byte_of_char);
    for (int byte = 0; byte < 256; byte++) {
        d->byte_of_char[byte_level_char(byte)] = byte;
    }
    return advance(d, PHASE_TOKENS, PHASE_FUSED, err);
}

static fata_status read_byte_fallback(void *component, arena *a, const json *op, fata_error *err) {
    (void)a, (void)op;
    decoder *d = component;
    d->byte_fallback = true;
    return advance(d, PHASE_TOKENS, PHASE_BYTES, err);
}

static fata_status read_fuse(void *component, arena *a, const json *op, fata_error *err) {
    (void)a, (void)op;
    return advance(component, PHASE_STRIPPED, PHASE_FUSED, err);
}

static fata_status read_strip(void *component, arena *a, const json *op, fata_error *err) {
    decoder *d = component;
    if (d->phase != PHASE_FUSED || json_int(json_get(op, "stop"), 0) != 0) {
        return FAIL(err, FATA_UNSUPPORTED, "supported only once, after Fuse, with \"stop\": 0");
    }
    d->phase = PHASE_STRIPPED;
    d->table->strip_count = json_int(json_get(op, "start"), 0);
    return component_char(a, op, "content", &d->table->strip, err);
}

/* A token with a character outside the alphabet, as added ones may have, stands for itself. */
static span unspell_bytes(const decoder *d, arena *a, span token) {
    char *bytes = arena_alloc(a, token.length, 1);
    size_t length = 0;
    for (size_t i = 0; i < token.length;) {
        int32_t c = span_next_char(token, &i);
        if (c >= BYTE_CHAR_LIMIT || d->byte_of_char[c] < 0) {
            return (span){memcpy(bytes, token.at, token.length), token.length};
        }
        bytes[length++] = (char)d->byte_of_char[c];
    }
    return (span){bytes, length};
}

/* Reads a token such as <0x0A>. */
static bool parse_byte_token(span token, char *byte) {
    if (token.length != 6 || !span_starts_with(token, span_of("<0x")) || token.at[5] != '>' ||
        strspn(token.at + 3, "0123456789ABCDEFabcdef") != 2) {
        return false;
    }
    *byte = (char)strtol(token.at + 3, NULL, 16);
    return true;
}

static fata_status decode_token(decoder *d, arena *a, span token, bool is_opening, span *out,
                                fata_error *err) {
    for (int i = 0; i < d->rewrite_count; i++) {
        const rewrite *r = &d->rewrites[i];
        soft_buffer *text = &d->texts[i % 2];
        text->length = 0;
        span replacement = is_opening ? r->opening_replacement : r->replacement;
        TRY(pattern_replace(&r->pattern, &d->scratch, token, replacement, text, err));
        token = soft_buffer_span(text);
    }
    char byte = 0;
    if (d->byte_level) {
        *out = unspell_bytes(d, a, token);
    } else if (d->byte_fallback && parse_byte_token(token, &byte)) {
        *out = (span){arena_copy(a, &byte, 1), 1};
    } else {
        size_t gap = d->joins_with_spaces && !is_opening;
        char *text = arena_alloc(a, token.length + 1, 1);
        text[0] = ' ';
        memcpy(text + gap, token.at, token.length);
        *out = (span){text, gap + token.length};
    }
    return FATA_OK;
}

static fata_status decode_all(decoder *d, arena *a, const vocab *model, const added_tokens *added,
                              bool is_opening, span **out, fata_error *err) {
    span *texts = *out = ARENA_NEW(a, span, d->table->count);
    for (int i = 0; i < model->entries.count; i++) {
        const vocab_entry *entry = &model->entries.at[i];
        TRY(decode_token(d, a, entry->text, is_opening, &texts[entry->id], err));
    }
    for (int i = 0; i < added->tokens.count; i++) {
        const added_token *token = &added->tokens.at[i];
        texts[token->id] = (span){0};
        if (!token->special) {
            TRY(decode_token(d, a, token->text, is_opening, &texts[token->id], err));
        }
    }
    return FATA_OK;
}

fata_status decode_table_read(decode_table *table, arena *a, const json *value, const vocab *model,
                              const added_tokens *added, fata_error *err) {
    static const op_reader readers[] = {
        {"ByteFallback", read_byte_fallback}, {"ByteLevel", read_byte_level}, {"Fuse", read_fuse},
        {"Metaspace", read_metaspace},        {"Replace", read_replace},      {"Strip", read_strip},
    };
    static const component_format format = {"decoder", "decoders", readers, COUNT_OF(readers)};
    *table = (decode_table){.count = added->next_id};
    for (int i = 0; i < model->entries.count; i++) {
        table->count = MAX(table->count, model->entries.at[i].id + 1);
    }
    fata_status status = FATA_OK;
    decoder d = {.table = table, .joins_with_spaces = !value, .opening_differs = !value};
    TRY_OR_DONE(component_read(&format, value, &d, a, err));
    TRY_OR_DONE(decode_all(&d, a, model, added, false, &table->texts, err));
    table->opening_texts = table->texts;
    if (d.opening_differs) {
        status = decode_all(&d, a, model, added, true, &table->opening_texts, err);
    }
done:
    for (int i = 0; i < d.rewrite_count; i++) {
        pattern_free(&d.rewrites[i].pattern);
    }
    free(d.texts[0].bytes);
    free(d.texts[1].bytes);
    pattern_scratch_free(&d.scratch);
    return status;
}

decode_table decode_table_of_bytes(arena *a) {
    char *bytes = ARENA_NEW(a, char, 256);
    span *texts = ARENA_NEW(a, span, 256);
    for (int i = 0; i < 256; i++) {
        bytes[i] = (char)i;
        texts[i] = (span){bytes + i, 1};
    }
    return (decode_table){.texts = texts, .opening_texts = texts, .count = 256};
}
