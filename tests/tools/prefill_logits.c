/* prefill_logits MODEL DEVICE WEIGHTS FILE END ...: reads token ids from stdin. Those up to each
 * END make one prefill chunk, the rest take a decode step each, and FILE gets those steps' logits
 * as float32. The variable LORA may name an adapter, and RANKS a number of ranks for tensor
 * parallelism. Under mpirun, each process is a rank. */
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"
#include "engine/runner.h"
#include "engine/scheduler/prefill.h"

enum { MOST_TOKENS = 4096, SLOT = 3 };

static fata_status run_prefill(fata_model *m, const int32_t *tokens, char **ends, int *position,
                               fata_error *err) {
    int rows;
    TRY(engine_prefill_prepare(m, &rows, err));
    if (!rows) {
        return FAIL(err, FATA_UNSUPPORTED, "the model has no prefill program on this device");
    }
    for (; *ends; ends++) {
        int end = (int)strtol(*ends, NULL, 10);
        TRY(engine_prefill(m, SLOT, *position, tokens + *position, end - *position, err));
        *position = end;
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
    kv_cache_reserve(&m->kv, SLOT, count);
    TRY(engine_upload_page_table(m, err));
    TRY(run_prefill(m, tokens, ends, &position, err));
    TRY(engine_bucket(m, 1, &b, err));
    int64_t bytes = m->info.vocabulary * (int64_t)sizeof *logits;
    for (; position < count; position++) {
        step_state state = state_idle();
        state_set_row(&state, 0, SLOT, position, tokens[position], 1);
        TRY(engine_run(m, b, &state, 1, NULL, NULL, err));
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
