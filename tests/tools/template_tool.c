/* Renders chat templates for the Python tests. Each line of the input is a JSON object with
 * `variables`, and either a model's `folder` or a bare `template`. Each line of the output has the
 * `status`, and the `text`: the rendering, the error, or null for a model with no template. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "text/chat.h"
#include "text/jinja.h"

static fata_status render_folder(const json *request, strbuf *out, fata_error *err) {
    chat_template *t = NULL;
    TRY(chat_template_open(json_string(json_get(request, "folder"), NULL), &t, err));
    fata_status status =
        t ? chat_template_render(t, json_get(request, "variables"), out, err) : FATA_OK;
    chat_template_close(t);
    return status;
}

static fata_status render_source(const json *request, strbuf *out, fata_error *err) {
    size_t length = 0;
    const char *source = json_string(json_get(request, "template"), &length);
    jinja_template *t = NULL;
    TRY(jinja_template_new(source, length, &t, err));
    fata_status status = jinja_render(t, NULL, json_get(request, "variables"), out, err);
    jinja_template_free(t);
    return status;
}

static void answer(const char *line, size_t length) {
    fata_error err;
    json *request = NULL;
    strbuf text = {0};
    fata_status status = json_parse(line, length, &request, &err);
    if (status == FATA_OK) {
        status =
            (json_has(request, "folder") ? render_folder : render_source)(request, &text, &err);
    }
    if (status != FATA_OK) {
        strbuf_puts(&text, err.message);
    }
    strbuf quoted = {0};
    if (text.text) {
        json_write_string(&quoted, text.text, text.length);
    }
    printf("{\"status\": %d, \"text\": %s}\n", (int)status, quoted.text ? quoted.text : "null");
    strbuf_free(&quoted);
    strbuf_free(&text);
    json_free(request);
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        answer(line, strcspn(line, "\n"));
    }
    free(line);
    return 0;
}
