/* What a sweep runs. An object that has been opened must work after a call on it has failed. */
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/cuda.h"
#include "base/hash.h"
#include "base/util.h"
#include "engine/device.h"
#include "sweep.h"

enum { PROMPT_TOKENS = 34, MOST_TENSORS = 8, TENSOR_BYTES = 1 << 14 };

static void digest(outcome *out, const void *bytes, size_t size) {
    out->digest = hash_bytes(bytes, size, out->digest);
}

static bool on_token(void *user, int32_t token, const char *text, size_t length) {
    digest(user, &token, sizeof token);
    digest(user, length ? text : "", length);
    return true;
}

/* The rest of the prompt stays as it is. */
static fata_status begin_prompt(const fata_tokenizer *tokenizer, int32_t *prompt, fata_error *err) {
    static const char chat[] = "{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}]}";
    if (fata_has_chat_template(tokenizer)) {
        int32_t *tokens;
        size_t count;
        TRY(fata_tokenize_chat(tokenizer, chat, strlen(chat), &tokens, &count, err));
        memcpy(prompt, tokens, MIN(PROMPT_TOKENS, count) * sizeof *tokens);
        fata_free(tokens);
    }
    return FATA_OK;
}

static fata_status generate(fata_model *model, const fata_tokenizer *tokenizer,
                            const int32_t *prompt, outcome *out, fata_error *err) {
    fata_sampling sampling = *fata_info(model)->sampling;
    sampling.seeded = true;
    out->digest = 0;
    digest(out, prompt, PROMPT_TOKENS * sizeof *prompt);
    digest(out, &sampling.temperature, sizeof sampling.temperature);
    fata_request request = {sizeof request,       prompt,
                            PROMPT_TOKENS,        .max_tokens = 2,
                            .ignore_eos = true,   .tokenizer = tokenizer,
                            .on_token = on_token, .user = out,
                            .sampling = &sampling};
    return fata_generate(model, (fata_request *[]){&request}, 1, err);
}

/* model NAME DEVICE WEIGHTS KV_TOKENS [ADAPTER] */
static fata_status run_model(char **words, outcome *out, fata_error *err) {
    fata_model_options options = {sizeof options,
                                  words[1],
                                  .threads = 1,
                                  .weight_format = words[2],
                                  .kv_tokens = (int32_t)strtol(words[3], NULL, 10),
                                  .lora = words[4]};
    fata_tokenizer *tokenizer = NULL;
    fata_model *model = NULL;
    int32_t prompt[PROMPT_TOKENS] = {0};
    fata_status status;
    TRY_OR_DONE(fata_tokenizer_open(words[0], NULL, NULL, &tokenizer, err));
    TRY_OR_DONE(begin_prompt(tokenizer, prompt, err));
    TRY_OR_DONE(fata_model_open(words[0], &options, &model, err));
    if (generate(model, tokenizer, prompt, out, &out->cause) != FATA_OK) {
        TRY_OR_DONE(generate(model, tokenizer, prompt, out, err));
    } else if (fata_info(model)->fallback) {
        out->fell_back = true;
        error_set(&out->cause, "%s", fata_info(model)->fallback);
    }
done:
    fata_model_close(model);
    fata_tokenizer_close(tokenizer);
    return status;
}

static fata_status launch(fata_program *p, void *const *addresses, size_t count, fata_error *err) {
    TRY(fata_program_launch(p, addresses, count, NULL, err));
    return fata_program_wait(p, NULL, err);
}

/* program PATH DEVICE. Its tensors are small and bf16, and the last is its output. */
static fata_status run_program(char **words, outcome *out, fata_error *err) {
    static char bytes[TENSOR_BYTES];
    fata_program_options options = {sizeof options, words[1], .threads = 1};
    opened_device device;
    TRY(device_open(words[1], 1, &device, err));
    backend *b = device.backend;
    void *addresses[MOST_TENSORS] = {0};
    size_t count = 0;
    fata_program *p = NULL;
    fata_status status;
    TRY_OR_DONE(fata_program_open(words[0], &options, &p, err));
    memset(bytes, 0x3c, sizeof bytes);
    for (; count < MOST_TENSORS && fata_program_tensor(p, count); count++) {
        TRY_OR_DONE(b->calls->allocate(b, sizeof bytes, &addresses[count], err));
        TRY_OR_DONE(b->calls->upload(b, addresses[count], bytes, sizeof bytes, err));
    }
    if (launch(p, addresses, count, &out->cause) != FATA_OK) {
        TRY_OR_DONE(launch(p, addresses, count, err));
    }
    TRY_OR_DONE(b->calls->download(b, bytes, addresses[count - 1], sizeof bytes, err));
    digest(out, bytes, sizeof bytes);
done:
    fata_program_close(p);
    for (int i = 0; i < MOST_TENSORS; i++) {
        b->calls->release(b, addresses[i]);
    }
    b->calls->close(b);
    return status;
}

/* optimize PATH. The winner depends on times, so only its verdict is compared. */
static fata_status run_optimize(char **words, outcome *out, fata_error *err) {
    fata_optimization o = {sizeof o, "cpu", .threads = 1, .again = true};
    TRY(fata_optimize(words[0], &o, NULL, err));
    digest(out, &o.verdict, sizeof o.verdict);
    return FATA_OK;
}

/* compile. The source is new on each run, and the second try shows what the first has cached. */
static fata_status run_compile(char **words, outcome *out, fata_error *err) {
    static int runs;
    (void)words;
    cuda_device device;
    TRY(cuda_describe("sm_90", &device, err));
    strbuf source = {0};
    strbuf_printf(&source, "extern \"C\" __global__ void k() {} // %d", runs++);
    strbuf cubin = {0};
    cuda_compile(&device, source.text, &cubin, NULL, &out->cause);
    strbuf_free(&cubin);
    fata_status status = cuda_compile(&device, source.text, &cubin, NULL, err);
    out->digest = cubin.length > 0;
    strbuf_free(&cubin);
    strbuf_free(&source);
    return status;
}

scenario_fn scenario_find(const char *name, int word_count) {
    static const struct {
        const char *name;
        int word_count;
        scenario_fn run;
    } all[] = {{"model", 4, run_model},
               {"model", 5, run_model},
               {"program", 2, run_program},
               {"optimize", 1, run_optimize},
               {"compile", 0, run_compile}};
    for (int i = 0; i < COUNT_OF(all); i++) {
        if (strcmp(name, all[i].name) == 0 && word_count == all[i].word_count) {
            return all[i].run;
        }
    }
    return NULL;
}
