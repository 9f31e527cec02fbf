/* Each step hands its pieces straight to the next, so no list of words is ever built. */
#include "tokenizer/pretokenize.h"

#include <stdlib.h>

#include "base/util.h"

static const char gpt2_words[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

static pretokenizer_step *add_step(pretokenizer *p) {
    return &p->steps[p->count++];
}

static fata_status read_byte_level(void *stage, arena *a, const json *value, fata_error *err) {
    (void)a;
    pretokenizer_step *step = add_step(stage);
    step->spell_bytes = true;
    if (json_flag(json_get(value, "add_prefix_space"), true)) {
        step->prepend = PREPEND_ALWAYS;
        step->space = span_of(" ");
    }
    if (!json_flag(json_get(value, "use_regex"), true)) {
        return FATA_OK;
    }
    return pattern_from_regex(span_of(gpt2_words), &step->pattern, err);
}

static fata_status read_digits(void *stage, arena *a, const json *value, fata_error *err) {
    (void)a;
    bool individual = json_flag(json_get(value, "individual_digits"), false);
    return pattern_from_regex(span_of(individual ? "\\p{N}" : "\\p{N}+"), &add_step(stage)->pattern,
                              err);
}

static fata_status read_metaspace(void *stage, arena *a, const json *value, fata_error *err) {
    pretokenizer_step *step = add_step(stage);
    TRY(step_metaspace(a, value, &step->space, &step->prepend, err));
    if (json_flag(json_get(value, "split"), true)) {
        step->pattern.source = step->space;
        step->behavior = SPLIT_MERGED_WITH_NEXT;
    }
    return FATA_OK;
}

static fata_status read_split(void *stage, arena *a, const json *value, fata_error *err) {
    static const char *const behaviors[] = {
        [SPLIT_ISOLATED] = "Isolated",
        [SPLIT_REMOVED] = "Removed",
        [SPLIT_CONTIGUOUS] = "Contiguous",
        [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
        [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
    };
    pretokenizer_step *step = add_step(stage);
    step->invert = json_flag(json_get(value, "invert"), false);
    span behavior = {0};
    TRY(step_string(a, value, "behavior", &behavior, err));
    for (int i = 0; i < COUNT_OF(behaviors); i++) {
        if (span_is(behavior, behaviors[i])) {
            step->behavior = (split_behavior)i;
            return pattern_from_json(a, json_get(value, "pattern"), &step->pattern, err);
        }
    }
    return FAIL(err, FATA_UNSUPPORTED, "behavior \"%s\" is not supported", behavior.at);
}

fata_status pretokenizer_read(pretokenizer *p, arena *a, const json *value, fata_error *err) {
    static const step_reader readers[] = {
        {"ByteLevel", read_byte_level},
        {"Digits", read_digits},
        {"Metaspace", read_metaspace},
        {"Split", read_split},
    };
    static const stage_format format = {"pre_tokenizer", "pretokenizers", readers,
                                        COUNT_OF(readers)};
    return steps_read(&format, value, p, a, err);
}

void pretokenizer_free(pretokenizer *p) {
    for (int i = 0; i < p->count; i++) {
        pattern_free(&p->steps[i].pattern);
    }
}

fata_status pretokenizer_replace_first(pretokenizer *p, const char *regex, fata_error *err) {
    pattern_free(&p->steps[0].pattern);
    p->steps[0] = (pretokenizer_step){.behavior = SPLIT_ISOLATED};
    return pattern_from_regex(span_of(regex), &p->steps[0].pattern, err);
}

static fata_status rewrite_spaces(const pretokenizer_step *step, span *text, text_place place,
                                  soft_buffer *out, fata_error *err) {
    static const pattern space = {.source = {" ", 1}};
    bool wants_space = (step->prepend == PREPEND_ALWAYS && place != FOLLOWS_TEXT) ||
                       (step->prepend == PREPEND_FIRST && place == FOLLOWS_NOTHING);
    out->length = 0;
    if (wants_space && text->at[0] != ' ' && !span_starts_with(*text, step->space)) {
        TRY(soft_buffer_append(out, step->space, err));
    }
    TRY(pattern_replace(&space, NULL, *text, step->space, out, err));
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

/* One step's walk over one piece, as a series of runs that are matches or lie between them. */
typedef struct {
    pretokenizer_pass *pass;
    int index;
    span text;
    text_place place;
    size_t start, end; /* The word so far, which the next run may join. */
    bool ends_in_match;
} splitter;

static fata_status run_step(pretokenizer_pass *pass, int index, span text, text_place place,
                            fata_error *err);

static fata_status end_word(splitter *s, fata_error *err) {
    const pretokenizer_step *step = &s->pass->pretokenizer->steps[s->index];
    span word = span_slice(s->text, s->start, s->end);
    text_place place = s->start == 0 ? s->place : FOLLOWS_TOKEN;
    s->start = s->end;
    if (word.length == 0 || (step->behavior == SPLIT_REMOVED && s->ends_in_match)) {
        return FATA_OK;
    }
    if (step->spell_bytes) {
        TRY(spell_bytes(&word, &s->pass->spelled[s->index], err));
    }
    return run_step(s->pass, s->index + 1, word, place, err);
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
    const pretokenizer_step *step = &s->pass->pretokenizer->steps[s->index];
    bool is_match = matched != step->invert;
    if (!runs_join(step->behavior, s->ends_in_match, is_match)) {
        TRY(end_word(s, err));
    }
    s->end = end;
    s->ends_in_match = is_match;
    return FATA_OK;
}

static fata_status run_step(pretokenizer_pass *pass, int index, span text, text_place place,
                            fata_error *err) {
    if (index == pass->pretokenizer->count) {
        return pass->take_word(pass->user, text, err);
    }
    const pretokenizer_step *step = &pass->pretokenizer->steps[index];
    if (step->space.length > 0) {
        TRY(rewrite_spaces(step, &text, place, &pass->spaced[index], err));
    }
    splitter s = {.pass = pass, .index = index, .text = text, .place = place};
    pattern_match match = {0};
    do {
        if (step->pattern.source.length > 0) {
            TRY(pattern_next(&step->pattern, &pass->pattern, text, &match, err));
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

fata_status pretokenizer_split(pretokenizer_pass *pass, span text, text_place place,
                               fata_error *err) {
    return text.length > 0 ? run_step(pass, 0, text, place, err) : FATA_OK;
}

void pretokenizer_pass_free(pretokenizer_pass *pass) {
    for (int i = 0; i < STEP_LIMIT; i++) {
        free(pass->spaced[i].bytes);
        free(pass->spelled[i].bytes);
    }
    pattern_scratch_free(&pass->pattern);
}
