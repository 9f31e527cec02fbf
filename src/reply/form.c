#include "reply/form.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "reply/families.h"
#include "reply/response_template.h"

struct reply_form {
    fata_reply_form spelling;
    layout own;      /* The family's. */
    layout followed; /* The response template's. */
    bool follows;
    bool spells_followed; /* `spelling` is the response template's too. */
    fata_error warning;
};

static void append_without_spaces(strbuf *out, span text) {
    strbuf_puts(out, "");
    for (size_t i = 0; i < text.length; i++) {
        strbuf_append(out, text.at + i, !is_space(text.at[i]));
    }
}

/* Renders a call of one tool, with another one listed. The text is empty if the template fails.
 * Mistral's templates insist on ids of nine letters. */
static strbuf render_probe(const tokenizer *tokens, const chat_template *chat) {
    static const char probe[] =
        "{\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"uncalled\", "
        "\"description\": \"A tool.\", \"parameters\": {\"type\": \"object\", \"properties\": "
        "{\"y\": {\"type\": \"integer\", \"description\": \"A number.\"}}, \"required\": []}}}], "
        "\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}, {\"role\": \"assistant\", "
        "\"content\": \"\", \"tool_calls\": [{\"id\": \"abcdefghi\", \"type\": \"function\", "
        "\"function\": {\"name\": \"probe\", \"arguments\": {\"x\": 1}}}]}]}";
    json *variables = NULL;
    rendered_chat rendered = {0};
    bool is_good = chat && json_parse(probe, strlen(probe), &variables, NULL) == FATA_OK &&
                   chat_template_render(chat, tokens, variables, &rendered, NULL) == FATA_OK;
    strbuf text = {0};
    append_without_spaces(&text, (span){rendered.text.text, is_good ? rendered.text.length : 0});
    rendered_chat_free(&rendered);
    json_free(variables);
    return text;
}

static const family *find_by_sign(const char *rendered) {
    const family *f = NULL;
    bool has_sign = false;
    for (int i = 0; !has_sign && (f = family_at(i)); i++) {
        strbuf sign = {0};
        append_without_spaces(&sign, span_of(f->sign));
        has_sign = strstr(rendered, sign.text) != NULL;
        strbuf_free(&sign);
    }
    return f;
}

static const family *find_by_token(const tokenizer *tokens) {
    const family *f = NULL;
    for (int i = 0; (f = family_at(i)); i++) {
        if (f->token && tokenizer_added_id(tokens, f->token, strlen(f->token)) >= 0) {
            break;
        }
    }
    return f;
}

static void add_built_in(layout *l, const tokenizer *tokens, const region_spec *spec) {
    fata_status status = layout_add(l, tokens, spec, NULL);
    assert(status == FATA_OK);
    (void)status;
}

/* Where the caller describes the tools, it asks for Hermes calls. The model then sees the markers
 * spelled in its prompt, and may copy them so. */
static void ask_for_hermes(reply_form *f, const tokenizer *tokens) {
    const family *hermes = family_at(0);
    region_spec calls = *hermes->regions[1];
    calls.may_be_spelled = true;
    add_built_in(&f->own, tokens, &calls);
    add_built_in(&f->followed, tokens, &calls);
    const fata_reply_form *own = &f->spelling;
    f->spelling = (fata_reply_form){own->name,
                                    own->warning,
                                    .reasoning_begin = own->reasoning_begin,
                                    .reasoning_end = own->reasoning_end,
                                    .content_begin = own->content_begin,
                                    .call = hermes->spelling.call,
                                    .call_separator = hermes->spelling.call_separator};
}

static void follow(reply_form *f, const tokenizer *tokens, const json *response_template,
                   const family *by_sign) {
    fata_reply_form spelling = {0};
    f->follows = response_template_read(response_template, tokens, &f->followed, &spelling,
                                        &f->warning) == FATA_OK;
    f->spells_followed = f->follows && !by_sign;
    f->spelling = f->spells_followed ? spelling : f->spelling;
    if (f->follows) {
        f->spelling.name = "response_template";
        /* A template that says nothing of calls leaves them to the family. */
        bool lacks_calls = by_sign && !layout_has_calls(&f->followed);
        for (int i = 0; i < f->own.regions.count && lacks_calls; i++) {
            if (region_is_call(&f->own.regions.at[i])) {
                add_built_in(&f->followed, tokens, &f->own.regions.at[i].spec);
            }
        }
    } else {
        layout_free(&f->followed);
        error_prefix(&f->warning, "the response_template of tokenizer_config.json is not followed");
        f->spelling.warning = f->warning.message;
    }
}

reply_form *reply_form_new(const tokenizer *tokens, const chat_template *chat,
                           const json *response_template) {
    strbuf rendered = render_probe(tokens, chat);
    const family *by_sign = find_by_sign(rendered.text);
    const family *found = by_sign ? by_sign : find_by_token(tokens);
    bool shows_tools = strstr(rendered.text, "uncalled") != NULL;
    strbuf_free(&rendered);

    reply_form *f = xcalloc(1, sizeof *f);
    f->spelling = (found ? found : family_at(0))->spelling;
    f->spelling.name = found ? f->spelling.name : "none";
    for (int i = 0; found && i < MAX_FAMILY_REGIONS && found->regions[i]; i++) {
        add_built_in(&f->own, tokens, found->regions[i]);
    }
    if (!found) {
        add_built_in(&f->own, tokens, &think_region);
    }
    if (response_template) {
        follow(f, tokens, response_template, by_sign);
    }
    f->spelling.takes_tools = (by_sign && by_sign->always_takes_tools) ||
                              (shows_tools && layout_has_calls(reply_form_layout(f, false)));
    if (!f->spelling.takes_tools) {
        ask_for_hermes(f, tokens);
    }
    return f;
}

void reply_form_free(reply_form *f) {
    if (f) {
        layout_free(&f->own);
        layout_free(&f->followed);
        free(f);
    }
}

const fata_reply_form *reply_form_spelling(const reply_form *f) {
    return &f->spelling;
}

const layout *reply_form_layout(const reply_form *f, bool is_constrained) {
    return (is_constrained ? f->spells_followed : f->follows) ? &f->followed : &f->own;
}
