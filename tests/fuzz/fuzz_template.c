/* A Jinja template, and its variables. */
#include "harness.h"
#include "jinja/jinja.h"

void fuzz(part input) {
    part source = next_part(&input);
    jinja_template *t = NULL;
    json *variables = NULL;
    rendered_chat chat = {0};
    fata_error err;
    if (accepted(jinja_template_new(source.at, source.length, &t, &err), err.message)) {
        /* Without them it still runs, on undefined values. */
        accepted(json_parse(input.at, input.length, &variables, &err), err.message);
        EXPECT(accepted(jinja_render(t, NULL, variables, NULL, &chat, &err), err.message) ||
               chat.text.length == 0);
        EXPECT(chat.origins.length == chat.text.length);
    }
    rendered_chat_free(&chat);
    json_free(variables);
    jinja_template_free(t);
}
