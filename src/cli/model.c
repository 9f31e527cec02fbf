#include "cli/model.h"

#include <stdlib.h>
#include <string.h>

#include "app/log.h"
#include "cli/io.h"
#include "cli/progress.h"

static const flag flags[] = {
    {"device", 0, "D", "auto (the default), cpu, cuda, cuda:N or cuda:N,M,...", flag_text,
     FIELD(device)},
    {"threads", 0, "N", "CPU threads (default: one a core)", flag_number, FIELD(threads), 1, 1024},
    {"kv-tokens", 0, "N", "Tokens that the KV cache holds", flag_number, FIELD(kv_tokens), 1,
     MAX_TOKENS},
    {"max-context", 0, "N", "The most tokens in a request, with its reply", flag_number,
     FIELD(max_context), 2, MAX_TOKENS},
    {"max-batch", 0, "N", "Requests that run side by side (default: up to 256)", flag_number,
     FIELD(max_batch), 1, FATA_MAX_BATCH},
    WEIGHTS_FLAG,
    {"activations", 0, "HOW", "On the CPU: auto (the default), exact or rounded", flag_text,
     FIELD(activations)},
    LORA_FLAG,
    {"no-megakernel", 0, NULL, "Launch each stage by itself", flag_switch, FIELD(no_megakernel)},
    {"no-prefix-cache", 0, NULL, "Prefill every prompt from its start", flag_switch,
     FIELD(no_prefix_cache)},
    {"profile", 0, "FILE", "Write the last step's trace, and print a table", flag_text,
     FIELD(profile)},
    RANKS_FLAG,
    {0},
};

const flag_group model_flags = {"Flags of the model", flags};

static const flag text_flags[] = {
    {"tokenizer", 0, "MODEL", "Take the tokenizer and chat template from this model", flag_text,
     FIELD(tokenizer)},
    {"chat-template", 0, "FILE", "Use this Jinja template for chats", flag_text,
     FIELD(chat_template)},
    {0},
};

const flag_group tokenizer_flags = {"Flags of the tokenizer", text_flags};

static long mpirun_variable(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

bool under_mpirun(void) {
    return mpirun_variable("OMPI_COMM_WORLD_SIZE") > 1;
}

bool is_follower_rank(const command *c) {
    bool runs_model = false;
    for (int i = 0; i < MAX_GROUPS; i++) {
        runs_model |= c->groups[i] == &model_flags;
    }
    return runs_model && mpirun_variable("OMPI_COMM_WORLD_RANK") > 0;
}

bool follow_model(const arguments *args) {
    fata_model *model = NULL;
    fata_error err;
    bool ok = open_model(args, &model) && succeeded(fata_follow(model, &err), &err);
    fata_model_close(model);
    return ok;
}

static bool load_chat_template(fata_tokenizer *tokenizer, const char *path) {
    buffer source = {0};
    fata_error err;
    bool ok = buffer_read_file(&source, path);
    if (ok) {
        size_t length = strip_bom_and_crlf(source.bytes, source.length);
        ok = fata_set_chat_template(tokenizer, source.bytes, length, &err) == FATA_OK ||
             FAILURE("%s: %s", path, err.message);
    }
    buffer_close(&source);
    return ok;
}

bool open_tokenizer(const arguments *args, fata_tokenizer **out) {
    progress bar = {0};
    fata_error err;
    const char *name = args->tokenizer ? args->tokenizer : args->model;
    fata_status status = fata_tokenizer_open(name, progress_show, &bar, out, &err);
    progress_end(&bar);
    return succeeded(status, &err) &&
           (!args->chat_template || load_chat_template(*out, args->chat_template));
}

bool open_model(const arguments *args, fata_model **out) {
    progress bar = {0};
    fata_model_options options = {
        .size = sizeof options,
        .device = args->device,
        .threads = args->threads,
        .kv_tokens = args->kv_tokens,
        .max_context = args->max_context,
        .max_batch = args->max_batch,
        .compile_ahead = args->compile_ahead,
        .no_megakernel = args->no_megakernel,
        .no_prefix_cache = args->no_prefix_cache,
        .profile = args->profile != NULL,
        .weight_format = args->weight_format,
        .activations = args->activations,
        .lora = args->lora,
        .ranks = args->ranks,
        .mpi = under_mpirun(),
        .progress = progress_show,
        .user = &bar,
    };
    fata_error err;
    fata_status status = fata_model_open(args->model, &options, out, &err);
    progress_end(&bar);
    if (status == FATA_OK && fata_info(*out)->rank == 0) {
        log_fallback(*out, NULL);
    }
    return succeeded(status, &err);
}

bool save_profile(const arguments *args, fata_model *model) {
    if (!args->profile) {
        return true;
    }
    char *trace = NULL, *table = NULL;
    fata_error err;
    if (!succeeded(fata_profile(model, &trace, &table, &err), &err)) {
        return false;
    }
    log_text(table, strlen(table));
    bool ok = file_save(args->profile, trace, strlen(trace));
    fata_free(trace);
    fata_free(table);
    return ok;
}
