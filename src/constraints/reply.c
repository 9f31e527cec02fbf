#include "constraints/reply.h"

#include "constraints/arguments.h"

enum { MAX_BLANKS = 4, SPELLINGS = 2 };

static strview text_of(const char *text) {
    return strview_of(text ? text : "");
}

/* The part of a call before the tool's name. */
static strview head_of(const char *call) {
    return (strview){call, strview_find(strview_of(call), "$name")};
}

static strview first_text(const fata_reply_form *form) {
    return form->calls_begin ? strview_of(form->calls_begin) : head_of(text_of(form->call).at);
}

bool reply_model_reasons(const fata_tokenizer *tokenizer) {
    strview begin = text_of(fata_reply_form_of(tokenizer)->reasoning_begin);
    token_list ids = {0};
    fata_tokenize_bare(tokenizer, begin.at, begin.length, &ids.tokens, &ids.count, NULL);
    fata_free(ids.tokens);
    return ids.count == 1 || spelling_has_token(&(speller){.tokenizer = tokenizer}, begin);
}

/* Free text can lead to a call only if a tag begins the call, and nothing else does. */
bool reply_has_calls_first(const reply_demands *d) {
    const fata_reply_form *form = fata_reply_form_of(d->tokenizer);
    strview first = first_text(form);
    return d->content || d->needs_call || form->content_begin || first.length == 0 ||
           !strchr("<[", *first.at);
}

static rule arguments_of(const speller *s, const reply_demands *d, fields *function,
                         shared_rules *shared) {
    const fata_reply_form *form = fata_reply_form_of(d->tokenizer);
    fields schema = fields_child(function, "parameters");
    bool enforces = d->needs_call || field_flag(function, "strict", false);
    if (enforces && !schema.object) {
        return form->argument ? NOTHING : grammar_literal(s->g, "{}");
    }
    schema.object = enforces ? schema.object : NULL;
    return form->argument ? arguments_compile(s, form, &schema, shared)
                          : schema_compile(s->g, &schema, true);
}

/* For each spelling of a call, matches it from the name on, for any tool that is allowed. */
static void add_tails(const speller *s, const reply_demands *d, const char *const calls[SPELLINGS],
                      rule tails[SPELLINGS]) {
    shared_rules shared = {0};
    for (size_t i = 0; i < count_of(field_any(d->request, "tools")); i++) {
        fields tool = fields_item(d->request, "tools", i);
        fields function = fields_child(&tool, "function");
        strview name = string_of(field_any(&function, "name"));
        if (d->named_tool && strcmp(name.at, d->named_tool) != 0) {
            continue;
        }
        rule arguments = arguments_of(s, d, &function, &shared);
        for (int j = 0; j < SPELLINGS && calls[j]; j++) {
            rule tail =
                spelling_fill(s, strview_of(calls[j] + head_of(calls[j]).length), name, arguments);
            tails[j] = grammar_add_choice(s->g, tails[j], tail);
        }
    }
    json_object_put(shared.compiled);
}

static rule calls_rule(const speller *s, const reply_demands *d) {
    grammar *g = s->g;
    const fata_reply_form *form = fata_reply_form_of(d->tokenizer);
    const char *const calls[SPELLINGS] = {form->call, form->other_call};
    rule tails[SPELLINGS] = {NOTHING};
    add_tails(s, d, calls, tails);
    rule call = NOTHING;
    for (int j = 0; j < SPELLINGS && calls[j]; j++) {
        call =
            grammar_add_choice(g, call, SEQUENCE(g, spelling_rule(s, head_of(calls[j])), tails[j]));
    }
    rule first;
    if (reply_has_calls_first(d)) {
        first = SEQUENCE(g, spelling_rule(s, text_of(form->calls_begin)), call);
    } else {
        rule before = spelling_until(s, first_text(form), true);
        first = SEQUENCE(g, before, form->calls_begin ? call : tails[0]);
    }
    bool is_single = d->one_call || d->named_tool || !form->call_separator;
    rule another = SEQUENCE(g, spelling_rule(s, text_of(form->call_separator)), call);
    rule others = is_single || !another ? NOTHING : grammar_repeat(g, another, 0, UNBOUNDED);
    return SEQUENCE(g, first, others, spelling_rule(s, text_of(form->calls_end)));
}

/* Matches any text that does not begin as a call does. */
static rule other_text(grammar *g, const fata_reply_form *form) {
    rule rest = grammar_add(g, (rule_info){FATA_RULE_UNTIL, .text = strview_of("")});
    if (form->content_begin) {
        return rest;
    }
    strview first = first_text(form);
    const char bytes[] = {' ', '\n', '\t', '\r', *(first.length ? first.at : " ")};
    return SEQUENCE(
        g, grammar_add(g, (rule_info){FATA_RULE_NONE_OF, .text = {bytes, sizeof bytes}}), rest);
}

static rule answer_rule(grammar *g, const reply_demands *d) {
    const fata_reply_form *form = fata_reply_form_of(d->tokenizer);
    speller s = {g, d->tokenizer, !form->takes_tools};
    rule calls = d->request ? calls_rule(&s, d) : NOTHING;
    if (d->needs_call || !reply_has_calls_first(d)) {
        return calls;
    }
    s.may_spell = false;
    rule begin = spelling_rule(&s, text_of(form->content_begin));
    if (begin && d->first_part == FATA_PART_CONTENT) {
        begin = grammar_either(g, begin, NOTHING);
    }
    rule content = SEQUENCE(g, begin, d->content ? d->content : other_text(g, form));
    return grammar_add_choice(g, calls, content);
}

static rule rest_of_reasoning(const speller *s, const fata_reply_form *form) {
    rule blanks = grammar_repeat(s->g, grammar_one_of(s->g, " \n"), 0, MAX_BLANKS);
    return SEQUENCE(s->g, spelling_until(s, strview_of(form->reasoning_end), false), blanks);
}

/* A spelled </think> ends the reasoning only if its <think> was spelled too. */
static rule reasoning_rule(grammar *g, const reply_demands *d) {
    const fata_reply_form *form = fata_reply_form_of(d->tokenizer);
    strview begin = strview_of(form->reasoning_begin);
    speller spelled = {g, d->tokenizer, true};
    speller s = {g, d->tokenizer, !spelling_has_token(&spelled, begin)};
    rule rest = rest_of_reasoning(&s, form);
    if (d->first_part == FATA_PART_REASONING) {
        return rest;
    }
    rule whole = SEQUENCE(g, spelling_rule(&s, begin), rest);
    if (!s.may_spell && strview_equals(begin, strview_of("<think>"))) {
        rule letters = SEQUENCE(g, grammar_literal(g, begin.at), rest_of_reasoning(&spelled, form));
        whole = grammar_either(g, whole, letters);
    }
    return grammar_either(g, whole, NOTHING);
}

rule reply_compile(grammar *g, const reply_demands *d, api_error *error) {
    const fata_reply_form *form = fata_reply_form_of(d->tokenizer);
    bool is_reasoning = d->first_part == FATA_PART_REASONING;
    if ((d->request && !form->call) || (is_reasoning && !form->reasoning_end)) {
        api_error_set(error, STATUS_BAD_REQUEST,
                      "cannot enforce a format or a tool's schema: the model's response_template "
                      "does not say in plain text how to write %s",
                      is_reasoning && !form->reasoning_end ? "the end of reasoning" : "a call");
        return NOTHING;
    }
    bool may_begin = d->first_part == FATA_PART_START && d->may_reason && form->reasoning_end;
    rule reasoning = is_reasoning || may_begin ? reasoning_rule(g, d) : NOTHING;
    return SEQUENCE(g, reasoning, answer_rule(g, d));
}

static bool has_strict_tool(fields *request) {
    bool has_one = false;
    for (size_t i = 0; i < count_of(field_any(request, "tools")); i++) {
        fields tool = fields_item(request, "tools", i);
        fields function = fields_child(&tool, "function");
        has_one |= field_flag(&function, "strict", false);
    }
    return has_one;
}

bool reply_prepare(grammar *g, reply_demands *d, fata_reader_options options, fata_reader **reader,
                   api_error *error) {
    options.is_constrained =
        d->content || (d->request && (d->needs_call || has_strict_tool(d->request)));
    options.calls_first = options.is_constrained && reply_has_calls_first(d);
    options.tools = d->request ? document_print(field_any(d->request, "tools")).at : NULL;
    options.one_call = d->one_call;
    fata_error err;
    api_error_check(error, "", fata_reader_open(d->tokenizer, &options, reader, &err), &err);
    d->first_part = fata_reader_part(*reader);
    rule root = options.is_constrained ? reply_compile(g, d, error) : NOTHING;
    return grammar_finish(g, root, d->tokenizer, error);
}
