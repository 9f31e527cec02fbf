/* Each operation passes its words straight to the next, so no list of words is ever built. */
#include "tokenizer/pretokenize.h"

#include <stdlib.h>

#include "base/util.h"

const char gpt2_words[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

static pretokenizer_op *add_op(pretokenizer *p) {
    return &p->ops[p->count++];
}

static fata_status read_byte_level(void *component, arena *a, const json *value, fata_error *err) {
    (void)a;
    pretokenizer_op *op = add_op(component);
    op->spell_bytes = true;
    if (json_flag(json_get(value, "add_prefix_space"), true)) {
        op->prepend = PREPEND_ALWAYS;
        op->space = span_of(" ");
    }
    if (!json_flag(json_get(value, "use_regex"), true)) {
        return FATA_OK;
    }
    return pattern_from_regex(span_of(gpt2_words), &op->pattern, err);
}

static fata_status read_digits(void *component, arena *a, const json *value, fata_error *err) {
    (void)a;
    bool individual = json_flag(json_get(value, "individual_digits"), false);
    return pattern_from_regex(span_of(individual ? "\\p{N}" : "\\p{N}+"),
                              &add_op(component)->pattern, err);
}

static fata_status read_metaspace(void *component, arena *a, const json *value, fata_error *err) {
    pretokenizer_op *op = add_op(component);
    TRY(component_metaspace(a, value, &op->space, &op->prepend, err));
    if (json_flag(json_get(value, "split"), true)) {
        op->pattern.source = op->space;
        op->behavior = SPLIT_MERGED_WITH_NEXT;
    }
    return FATA_OK;
}

static fata_status read_split(void *component, arena *a, const json *value, fata_error *err) {
    static const char *const behaviors[] = {
        [SPLIT_ISOLATED] = "Isolated",
        [SPLIT_REMOVED] = "Removed",
        [SPLIT_CONTIGUOUS] = "Contiguous",
        [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
        [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
    };
    pretokenizer_op *op = add_op(component);
    op->invert = json_flag(json_get(value, "invert"), false);
    span behavior = {0};
    TRY(component_string(a, value, "behavior", &behavior, err));
    for (int i = 0; i < COUNT_OF(behaviors); i++) {
        if (span_is(behavior, behaviors[i])) {
            op->behavior = (split_behavior)i;
            return pattern_from_json(a, json_get(value, "pattern"), &op->pattern, err);
        }
    }
    return FAIL(err, FATA_UNSUPPORTED, "behavior \"%s\" is not supported", behavior.at);
}

fata_status pretokenizer_read(pretokenizer *p, arena *a, const json *value, fata_error *err) {
    static const op_reader readers[] = {
        {"ByteLevel", read_byte_level},
        {"Digits", read_digits},
        {"Metaspace", read_metaspace},
        {"Split", read_split},
    };
    static const component_format format = {"pre_tokenizer", "pretokenizers", readers,
                                            COUNT_OF(readers)};
    return component_read(&format, value, p, a, err);
}

void pretokenizer_free(pretokenizer *p) {
    for (int i = 0; i < p->count; i++) {
        pattern_free(&p->ops[i].pattern);
    }
}

fata_status pretokenizer_replace_first(pretokenizer *p, const char *regex, fata_error *err) {
    pattern_free(&p->ops[0].pattern);
    p->ops[0] = (pretokenizer_op){.behavior = SPLIT_ISOLATED};
    return pattern_from_regex(span_of(regex), &p->ops[0].pattern, err);
}

static fata_status rewrite_spaces(const pretokenizer_op *op, span *text, text_context context,
                                  soft_buffer *out, fata_error *err) {
    static const pattern space = {.source = {" ", 1}};
    bool wants_space = (op->prepend == PREPEND_ALWAYS && context != FOLLOWS_TEXT) ||
                       (op->prepend == PREPEND_FIRST && context == FOLLOWS_NOTHING);
    out->length = 0;
    if (wants_space && text->at[0] != ' ' && !span_starts_with(*text, op->space)) {
        TRY(soft_buffer_append(out, op->space, err));
    }
    TRY(pattern_replace(&space, NULL, *text, op->space, out, err));
    *text = soft_buffer_span(out);
    return FATA_OK;
}

static fata_status spell_bytes(span *text, soft_buffer *out, fata_error *err) {
    out->length = 0;
    TRY(soft_buffer_reserve(out, 2 * text->length, err));
    char *to = out->bytes;
    for (size_t i = 0; i < text->length; i++) {
        int32_t c = byte_level_char((unsigned char)text->at[i]);
        if (c >= 0x80) {
            to[out->length++] = (char)(0xC0 | c >> 6);
            c = 0x80 | (c & 0x3F);
        }
        to[out->length++] = (char)c;
    }
    *text = soft_buffer_span(out);
    return FATA_OK;
}

/* The state of one operation as it splits one span into runs: matches, and the gaps between
 * them. */
typedef struct {
    pretokenizer_pass *pass;
    int index;
    span text;
    text_context context;
    size_t start, end; /* The word so far, which the next run may join. */
    bool ends_in_match;
} splitter;

static fata_status run_op(pretokenizer_pass *pass, int index, span text, text_context context,
                          fata_error *err);

static fata_status end_word(splitter *s, fata_error *err) {
    const pretokenizer_op *op = &s->pass->pretokenizer->ops[s->index];
    span word = span_slice(s->text, s->start, s->end);
    text_context context = s->start == 0 ? s->context : FOLLOWS_TOKEN;
    s->start = s->end;
    if (word.length == 0 || (op->behavior == SPLIT_REMOVED && s->ends_in_match)) {
        return FATA_OK;
    }
    if (op->spell_bytes) {
        TRY(spell_bytes(&word, &s->pass->spelled[s->index], err));
    }
    return run_op(s->pass, s->index + 1, word, context, err);
}

static bool runs_join(split_behavior behavior, bool left_is_match, bool right_is_match) {
    switch (behavior) {
    case SPLIT_CONTIGUOUS:
        return left_is_match == right_is_match;
    case SPLIT_MERGED_WITH_PREVIOUS:
        return !left_is_match && right_is_match;
    case SPLIT_MERGED_WITH_NEXT:
        return left_is_match && !right_is_match;
    default:
        return false;
    }
}

static fata_status add_run(splitter *s, size_t end, bool matched, fata_error *err) {
    const pretokenizer_op *op = &s->pass->pretokenizer->ops[s->index];
    bool is_match = matched != op->invert;
    if (!runs_join(op->behavior, s->ends_in_match, is_match)) {
        TRY(end_word(s, err));
    }
    s->end = end;
    s->ends_in_match = is_match;
    return FATA_OK;
}

static fata_status run_op(pretokenizer_pass *pass, int index, span text, text_context context,
                          fata_error *err) {
    if (index == pass->pretokenizer->count) {
        return pass->take_word(pass->user, text, err);
    }
    const pretokenizer_op *op = &pass->pretokenizer->ops[index];
    if (op->space.length > 0) {
        TRY(rewrite_spaces(op, &text, context, &pass->spaced[index], err));
    }
    splitter s = {.pass = pass, .index = index, .text = text, .context = context};
    pattern_match match = {0};
    do {
        if (op->pattern.source.length > 0) {
            TRY(pattern_next(&op->pattern, &pass->pattern, text, &match, err));
        }
        size_t gap_end = match.found ? match.start : text.length;
        if (gap_end > s.end) {
            TRY(add_run(&s, gap_end, false, err));
        }
        if (match.found) {
            TRY(add_run(&s, match.end, true, err));
        }
    } while (match.found);
    return end_word(&s, err);
}

fata_status pretokenizer_split(pretokenizer_pass *pass, span text, text_context context,
                               fata_error *err) {
    return text.length > 0 ? run_op(pass, 0, text, context, err) : FATA_OK;
}

void pretokenizer_pass_free(pretokenizer_pass *pass) {
    for (int i = 0; i < COMPONENT_OP_LIMIT; i++) {
        free(pass->spaced[i].bytes);
        free(pass->spelled[i].bytes);
    }
    pattern_scratch_free(&pass->pattern);
}
