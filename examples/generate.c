/* Streams a model's continuation of a text.
 *
 *     cc generate.c $(pkg-config --cflags --libs fata) -o generate
 *     ./generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" */
#include <stdio.h>
#include <string.h>

#include <fata.h>

static bool print_token(void *user, int32_t token, const char *text, size_t length) {
    (void)user, (void)token;
    return fwrite(text, 1, length, stdout) == length && fflush(stdout) == 0;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "Usage: %s MODEL TEXT\n", argv[0]);
        return 2;
    }
    const char *name = argv[1], *text = argv[2];
    fata_tokenizer *tokenizer = NULL;
    fata_model *model = NULL;
    int32_t *prompt = NULL;
    size_t count = 0;
    fata_error err;

    bool ok = fata_tokenizer_open(name, NULL, NULL, &tokenizer, &err) == FATA_OK &&
              fata_tokenize(tokenizer, text, strlen(text), &prompt, &count, &err) == FATA_OK &&
              fata_model_open(name, NULL, &model, &err) == FATA_OK;
    if (ok) {
        fata_request request = {
            .size = sizeof request,
            .prompt = prompt,
            .prompt_count = count,
            .max_tokens = 32,
            .tokenizer = tokenizer,
            .on_token = print_token,
        };
        fata_request *batch[] = {&request};
        ok = fata_generate(model, batch, 1, &err) == FATA_OK;
        putchar('\n');
    }
    if (!ok) {
        fprintf(stderr, "%s\n", err.message);
    }

    fata_free(prompt);
    fata_model_close(model);
    fata_tokenizer_close(tokenizer);
    return ok ? 0 : 1;
}
