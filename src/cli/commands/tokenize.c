/* fata tokenize: stdin to a JSON list of ids. */
#include "app/json.h"
#include "cli/io.h"
#include "cli/model.h"

static bool tokenize(const arguments *args) {
    fata_tokenizer *tokenizer = NULL;
    buffer text = {0};
    int32_t *tokens = NULL;
    size_t count = 0;
    fata_error err;
    bool ok =
        open_tokenizer(args, &tokenizer) && buffer_read_stdin(&text) &&
        succeeded(fata_tokenize(tokenizer, text.bytes, text.length, &tokens, &count, &err), &err);
    if (ok) {
        json_put_ids(stdout, tokens, count);
        fputc('\n', stdout);
    }
    fata_free(tokens);
    buffer_close(&text);
    fata_tokenizer_close(tokenizer);
    return ok;
}

const command tokenize_command = {
    .name = "tokenize",
    .summary = "Print the token ids of stdin as a JSON list",
    .operands = {"MODEL"},
    .run = tokenize,
};
