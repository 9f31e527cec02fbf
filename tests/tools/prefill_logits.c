/* prefill_logits MODEL DEVICE WEIGHTS FILE END ...: reads token ids from stdin. Those up to each
 * END make one prefill step, the rest take a decode step each, and FILE gets those steps' logits
 * as float32. The variable LORA may name an adapter, and RANKS a number of ranks for tensor
 * parallelism. ACTIVATIONS is that option. Under mpirun, each process is a rank. */
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"
#include "engine/runner.h"

enum { MOST_TOKENS = 4096, SLOT = 3 };

/* Runs the step that has been described, whose rows end before `end`. */
static fata_status run_step(fata_model *m, const bucket *b, int end, fata_error *err) {
    kv_cache_reserve(&m->kv, SLOT, end);
    TRY(engine_upload_page_table(m, err));
    TRY(engine_run(m, b, 1, NULL, NULL, err));
    kv_cache_advance(&m->kv, SLOT, NULL, end);
    return FATA_OK;
}

/* A device with no prefill bucket takes the rows in its widest decode steps. */
static fata_status run_prefill(fata_model *m, const int32_t *tokens, char **ends, int *position,
                               fata_error *err) {
    step_shape widest = engine_widest(m, engine_widest(m, true).rows > 0);
    while (*ends) {
        int end = (int)strtol(*ends, NULL, 10);
        step_clear(&m->step);
        for (; *position < end && m->step.rows < widest.rows; ++*position) {
            step_add_row(&m->step, SLOT, *position, tokens[*position]);
            if (!widest.is_prefill) {
                step_add_output(&m->step, 1, STEP_ARGMAX, false);
            }
        }
        ends += *position == end;
        bucket *b =
            engine_find_bucket(m, widest.is_prefill ? (step_shape){m->step.rows, 0, true} : widest);
        TRY(engine_load_bucket(m, b, err));
        TRY(b->program ? run_step(m, b, *position, err)
                       : FAIL(err, FATA_UNSUPPORTED, "%s", m->info.fallback));
    }
    return FATA_OK;
}

static int read_tokens(int32_t *tokens) {
    int count = 0;
    for (char word[16]; count < MOST_TOKENS && scanf("%15s", word) == 1;) {
        tokens[count++] = (int32_t)strtol(word, NULL, 10);
    }
    return count;
}

static fata_status run(fata_model *m, const int32_t *tokens, int count, char **ends, float *logits,
                       FILE *out, fata_error *err) {
    int position = 0;
    const bucket *b;
    TRY(run_prefill(m, tokens, ends, &position, err));
    TRY(engine_bucket(m, 1, &b, err));
    int64_t bytes = m->info.vocabulary * (int64_t)sizeof *logits;
    for (; position < count; position++) {
        step_clear(&m->step);
        step_add_row(&m->step, SLOT, position, tokens[position]);
        step_add_output(&m->step, 1, STEP_ARGMAX, false);
        TRY(run_step(m, b, position + 1, err));
        TRY(m->backend->calls->download(m->backend, logits, m->sampling.memory.logits, bytes, err));
        fwrite(logits, 1, (size_t)bytes, out);
    }
    return FATA_OK;
}

int main(int count, char **words) {
    fata_error err = {"expected MODEL DEVICE WEIGHTS FILE END ..."};
    fata_model *m = NULL;
    FILE *out = count > 4 ? fopen(words[4], "wbe") : NULL;
    fata_status status = FATA_INVALID;
    if (out) {
        static int32_t tokens[MOST_TOKENS];
        int token_count = read_tokens(tokens);
        const char *ranks = getenv("RANKS");
        fata_model_options options = {sizeof options,
                                      words[2],
                                      .threads = 3,
                                      .kv_tokens = MOST_TOKENS,
                                      .max_context = token_count,
                                      .weight_format = words[3],
                                      .activations = getenv("ACTIVATIONS"),
                                      .lora = getenv("LORA"),
                                      .ranks = ranks ? (int32_t)strtol(ranks, NULL, 10) : 0,
                                      .mpi = getenv("OMPI_COMM_WORLD_SIZE") != NULL};
        status = fata_model_open(words[1], &options, &m, &err);
        float *logits = xcalloc(m ? (size_t)m->info.vocabulary : 1, sizeof *logits);
        if (m) {
            status = m->info.rank ? fata_follow(m, &err)
                                  : run(m, tokens, token_count, words + 5, logits, out, &err);
        }
        free(logits);
        fclose(out);
    }
    fata_model_close(m);
    if (status != FATA_OK) {
        fprintf(stderr, "%s\n", err.message);
    }
    return status != FATA_OK;
}
