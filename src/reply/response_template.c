#include "reply/response_template.h"

#include <string.h>

#include "base/util.h"
#include "reply/families.h"
#include "reply/sample.h"

/* The tokenizer has read the same file, and has reported any fault in it. */
json *response_template_load(const char *folder) {
    arena a = {0};
    json *config = NULL;
    json_read_optional(arena_printf(&a, "%s/tokenizer_config.json", folder), &config, NULL);
    json *spec = json_keep(json_get(config, "response_template"));
    json_free(config);
    arena_free(&a);
    return spec;
}

static bool is_text(const json *value, const char *text) {
    return span_is(span_from_json(value), text);
}

static const char *text_or(const json *value, const char *otherwise) {
    const char *text = json_string(value, NULL);
    return text && *text ? text : otherwise;
}

static const char *copy(arena *a, const char *text) {
    return text ? arena_printf(a, "%s", text) : NULL;
}

/* Reads KEY_pattern, or KEY as a text or a list of texts. `*out` is NULL if both are absent. */
static fata_status read_pattern(arena *a, const json *field, const char *key, const char **out,
                                fata_error *err) {
    const json *pattern = json_get(field, arena_printf(a, "%s_pattern", key));
    const json *texts = json_get(field, key);
    *out = copy(a, text_or(pattern, NULL));
    for (size_t i = 0; texts && i < MAX(json_count(texts), 1); i++) {
        const char *text = text_or(json_count(texts) ? json_at(texts, i) : texts, NULL);
        if (!text || pattern) {
            *out = NULL;
            break;
        }
        /* Of two texts that match in one place, the longer counts. */
        const char *escaped = pattern_of_literal(a, text);
        bool is_longer = false;
        for (size_t j = 0; j < i; j++) {
            is_longer |= span_starts_with(span_of(text), span_from_json(json_at(texts, j)));
        }
        *out = !*out ? escaped
                     : arena_printf(a, "%s|%s", is_longer ? escaped : *out,
                                    is_longer ? *out : escaped);
    }
    if (!*out && (pattern || texts)) {
        return FAIL(err, FATA_INVALID,
                    "expected either a text or a list of texts as '%s', or a regex as '%s_pattern'",
                    key, key);
    }
    return FATA_OK;
}

static fata_status read_quotes(arena *a, const json *arguments, region_spec *spec,
                               fata_error *err) {
    const json *pairs = json_get(arguments, "string_delims");
    const char *open = text_or(json_at(json_at(pairs, 0), 0), NULL);
    const char *close = text_or(json_at(json_at(pairs, 0), 1), NULL);
    if (json_count(pairs) > 1 || (json_count(pairs) == 1 && !(open && close))) {
        return FAIL(err, FATA_UNSUPPORTED, "'string_delims' must be one pair of texts");
    }
    spec->quote_open = open ? pattern_of_literal(a, open) : NULL;
    spec->quote_close = close ? pattern_of_literal(a, close) : NULL;
    return FATA_OK;
}

/* Returns what follows `prefix` in a placeholder such as "{content.name}", or NULL. */
static const char *placeholder_rest(arena *a, const json *value, const char *prefix) {
    span text = span_from_json(value);
    const char *start = arena_printf(a, "{%s", prefix);
    if (!text.at || !span_starts_with(text, span_of(start)) || text.at[text.length - 1] != '}') {
        return NULL;
    }
    const char *rest = arena_strndup(a, text.at + strlen(start), text.length - strlen(start) - 1);
    return strchr(rest, '.') ? NULL : rest;
}

/* Finds where the transform takes a call's name and arguments from. */
static fata_status read_transform(arena *a, const json *field, region_spec *spec, fata_error *err) {
    const json *transform = json_get(field, "transform");
    const json *call =
        json_has(transform, "function") ? json_get(transform, "function") : transform;
    const json *name = json_get(call, "name");
    const json *arguments = json_get(call, "arguments");
    bool is_list = json_flag(json_get(field, "transform_each"), false);
    const char *prefix = is_list ? "" : "content.";
    spec->name_key = placeholder_rest(a, name, prefix);
    spec->name_group = is_list ? NULL : placeholder_rest(a, name, "");
    spec->arguments_key = placeholder_rest(a, arguments, prefix);
    bool has_name = spec->name_key || spec->name_group;
    if (!is_list && is_text(arguments, "{content}") && spec->name_group) {
        spec->kind = HOLDS_ARGUMENTS;
    } else if (!call || is_text(call, "{content}") || (has_name && spec->arguments_key)) {
        spec->kind = HOLDS_OBJECT;
    } else {
        return FAIL(err, FATA_UNSUPPORTED,
                    "'transform' must take a function's name and arguments from a named group, "
                    "from {content} or from keys of it");
    }
    if (is_list) {
        const char *close = spec->close ? spec->close : "\\z";
        spec->open = arena_printf(a, "(?:%s)\\s*\\[", spec->open);
        spec->next = "(?<=\\})\\s*,(?=\\s*\\{)";
        spec->close = arena_printf(a, "\\]\\s*(?:%s)", close);
    }
    return FATA_OK;
}

static bool has_alternatives(const char *pattern) {
    for (const char *p = pattern; *p; p += 1 + (*p == '\\' && p[1])) {
        if (*p == '|') {
            return true;
        }
    }
    return false;
}

/* A pattern whose value is any text up to a closing tag is cut in two, so that values can stream.
 */
static void read_tag_pattern(arena *a, const char *pattern, region_spec *spec) {
    static const char *const values[] = {"(?P<value>.*?)", "(?P<value>[\\s\\S]*?)"};
    for (int i = 0; i < COUNT_OF(values) && !spec->merges_keys && !has_alternatives(pattern); i++) {
        const char *value = strstr(pattern, values[i]);
        const char *after = value ? value + strlen(values[i]) : "";
        if (*after && !strpbrk(after, "()") && strstr(pattern, "<key>") < value) {
            spec->kind = HOLDS_TAGS;
            spec->key = arena_strndup(a, pattern, (size_t)(value - pattern));
            spec->value_end = copy(a, after);
            spec->stray = spec->end;
            return;
        }
    }
    spec->pair = copy(a, pattern);
}

static fata_status read_tags(arena *a, const json *field, region_spec *spec, fata_error *err) {
    const json *arguments = json_get(field, "content_args");
    const json *parser = json_get(arguments, "value_parser");
    const char *pattern = text_or(json_get(arguments, "tag_pattern"), "");
    bool has_lines = is_text(json_get(field, "content"), "kv-lines");
    if (spec->kind != HOLDS_ARGUMENTS || !(has_lines || strstr(pattern, "<key>"))) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "needs a named group for the function's name, and a 'tag_pattern' with 'key'");
    }
    spec->kind = HOLDS_PAIRS;
    spec->skips_text = true;
    spec->merges_keys = json_flag(json_get(arguments, "merge_duplicates"), false);
    spec->parses_values = strcmp(text_or(json_get(parser, "name"), "text"), "text") != 0;
    bool trims =
        has_lines || (parser && json_flag(json_get(json_get(parser, "args"), "strip"), true));
    spec->trim = trims ? TRIM_ENDS : TRIM_NOTHING;
    spec->end = spec->close ? spec->close : "\\z";
    spec->close = NULL;
    if (has_lines) {
        const char *line = pattern_of_literal(a, text_or(json_get(arguments, "line_sep"), "\n"));
        const char *sign = pattern_of_literal(a, text_or(json_get(arguments, "kv_sep"), ":"));
        spec->pair = arena_printf(a, "(?:\\A|%s)(?<key>(?:(?!%s).)*?)%s(?<value>(?:(?!%s).)*)",
                                  line, line, sign, line);
    } else {
        read_tag_pattern(a, pattern, spec);
    }
    return read_quotes(a, json_get(parser, "args"), spec, err);
}

static fata_status read_calls(arena *a, const json *field, region_spec *spec, fata_error *err) {
    const json *content = json_get(field, "content");
    if (!spec->open) {
        return FAIL(err, FATA_UNSUPPORTED, "has no opening delimiter");
    }
    TRY(read_transform(a, field, spec, err));
    if (is_text(content, "xml-inline") || is_text(content, "kv-lines")) {
        return read_tags(a, field, spec, err);
    }
    if (!is_text(content, "json")) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "'content' is '%s'; expected json, xml-inline or kv-lines",
                    text_or(content, "text"));
    }
    return read_quotes(a, json_get(field, "content_args"), spec, err);
}

static fata_status read_field(arena *a, json_member field, region_spec *spec, fata_error *err) {
    TRY(read_pattern(a, field.value, "open", &spec->open, err));
    TRY(read_pattern(a, field.value, "close", &spec->close, err));
    if (strcmp(field.key, "tool_calls") == 0) {
        return read_calls(a, field.value, spec, err);
    }
    const char *open = spec->open;
    if (strstr(field.key, "think") || strstr(field.key, "reason")) {
        spec->kind = HOLDS_REASONING;
    } else {
        spec->kind = strcmp(field.key, "content") == 0 || !open ? HOLDS_CONTENT : HOLDS_NOTHING;
    }
    bool trims = json_flag(json_get(json_get(field.value, "content_args"), "strip"), true);
    spec->trim = trims ? TRIM_ENDS : TRIM_NOTHING;
    spec->join = copy(a, json_string(json_get(field.value, "join"), NULL));
    /* Some templates tell whether a reply reasons by looking ahead for </think>. That would hold
     * the whole reply back, and the prompt's end tells the same. */
    if (spec->kind == HOLDS_REASONING && open && strstr(open, "*?</think>)")) {
        spec->open = think_region.open;
        spec->leads = spec->may_be_spelled = true;
    }
    return FATA_OK;
}

static const char *sample(arena *a, const region *r, delimiter_role role) {
    bool is_key = role == KEY;
    return sample_of_pattern(a, r->spec.patterns[role], is_key ? "key" : r->spec.name_group,
                             is_key ? "$key" : "$name");
}

static void spell_calls(arena *a, const region *r, fata_reply_form *out) {
    const region_spec *spec = &r->spec;
    const char *open = sample(a, r, OPEN);
    const char *close = sample(a, r, spec->kind == HOLDS_TAGS ? END : CLOSE);
    const char *key = sample(a, r, KEY);
    const char *value_end = sample(a, r, VALUE_END);
    if (!open || !close || !key || !value_end || spec->kind == HOLDS_PAIRS) {
        return;
    }
    const char *body = "$arguments";
    if (spec->kind == HOLDS_OBJECT) {
        body = arena_printf(a, "{\"%s\": \"$name\", \"%s\": $arguments}",
                            spec->name_key ? spec->name_key : "name",
                            spec->arguments_key ? spec->arguments_key : "arguments");
    }
    if (spec->next) {
        out->calls_begin = arena_printf(a, "%s$gap", open);
        out->call = body;
        out->call_separator = ",$gap";
        out->calls_end = arena_printf(a, "$gap%s", close);
        return;
    }
    out->call = arena_printf(a, "%s$gap%s$gap%s", open, body, close);
    out->call_separator = "$gap";
    if (spec->kind == HOLDS_TAGS) {
        out->argument = out->string_argument = arena_printf(a, "%s$value%s$gap", key, value_end);
    }
}

static void spell(layout *l, fata_reply_form *out) {
    for (int i = 0; i < l->regions.count; i++) {
        const region *r = &l->regions.at[i];
        const char *open = sample(&l->arena, r, OPEN);
        const char *close = sample(&l->arena, r, CLOSE);
        if (region_is_call(r)) {
            spell_calls(&l->arena, r, out);
        } else if (r->spec.kind == HOLDS_CONTENT) {
            out->content_begin = open;
        } else if (r->spec.kind == HOLDS_REASONING && open && *open && close && *close) {
            out->reasoning_begin = open;
            out->reasoning_end = close;
        }
    }
}

fata_status response_template_read(const json *spec, const tokenizer *tokens, layout *out,
                                   fata_reply_form *spelling, fata_error *err) {
    const json *fields = json_get(spec, "fields");
    if (json_has(spec, "version") && json_int(json_get(spec, "version"), 0) != 1) {
        return FAIL(err, FATA_UNSUPPORTED, "'version' must be 1");
    }
    if (!json_next(fields, &(json_member){0})) {
        return FAIL(err, FATA_INVALID, "'fields' must be an object with at least one field");
    }
    const char *anchor;
    TRY(read_pattern(&out->arena, spec, "start_anchor", &anchor, err));
    TRY(layout_set_anchor(out, tokens, anchor, err));
    out->outside.spec.kind = HOLDS_NOTHING;
    for (json_member field = {0}; json_next(fields, &field);) {
        region_spec row = {0};
        fata_status status = read_field(&out->arena, field, &row, err);
        status = status == FATA_OK ? layout_add(out, tokens, &row, err) : status;
        if (status != FATA_OK) {
            error_prefix(err, "the field '%.100s'", field.key);
            return status;
        }
    }
    spell(out, spelling);
    return FATA_OK;
}
