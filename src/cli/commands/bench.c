/* fata bench: the time of a decode step, against the time that reading its bytes takes. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "app/json_write.h"
#include "app/log.h"
#include "cli/commands/commands.h"
#include "cli/io.h"
#include "cli/model.h"
#include "cli/sampling.h"

static double bandwidth_share(const fata_benchmark *b) {
    return b->step_bytes / (b->step_ms / 1000) / b->read_bytes_per_second;
}

static void print_json(const fata_model_info *info, const fata_benchmark *b) {
    fputs("{\"device\": ", stdout);
    json_put_string(stdout, info->device, strlen(info->device));
    printf(", \"batch\": %d, \"context\": %d, \"ms_per_token\": %.6g, \"bytes_per_token\": %.0f, "
           "\"read_gb_per_s\": %.6g, \"bandwidth_share\": %.6g, \"first_token_ms\": ",
           b->batch, b->context, b->step_ms, b->step_bytes, b->read_bytes_per_second / 1e9,
           bandwidth_share(b));
    if (b->prompt_tokens > 0) {
        printf("%.6g", b->first_token_ms);
    } else {
        fputs("null", stdout);
    }
    if (b->longest_context) {
        printf(", \"longest_context\": %d", b->longest_context);
    }
    fputs(", \"weight_format\": ", stdout);
    json_put_string(stdout, info->weight_format, strlen(info->weight_format));
    printf(", \"weight_bytes\": %" PRId64 ", \"kv_bytes\": %" PRId64 "}\n", info->weight_bytes,
           info->kv_bytes);
}

static void print_text(const fata_model_info *info, const fata_benchmark *b) {
    printf("device       %s\n", info->device);
    printf("weights      %s\n", info->weight_format);
    printf("memory       %.3f GB of weights, %.3f GB of KV\n", (double)info->weight_bytes / 1e9,
           (double)info->kv_bytes / 1e9);
    printf("decode       %.3f ms a token at batch %d, context %d", b->step_ms, b->batch,
           b->context);
    if (b->longest_context) {
        printf(" to %d", b->longest_context);
    }
    printf(" (%.1f tokens/s in all)\n", 1000 * b->batch / b->step_ms);
    printf("bandwidth    %.3f GB a token: %.1f%% of a plain read at %.1f GB/s\n",
           b->step_bytes / 1e9, 100 * bandwidth_share(b), b->read_bytes_per_second / 1e9);
    if (b->prompt_tokens > 0) {
        printf("first token  %.3f ms after a prompt of %d\n", b->first_token_ms, b->prompt_tokens);
    }
}

static int32_t needed_kv_tokens(const arguments *args) {
    double growth = args->longest_context ? (double)args->longest_context / args->context : 1;
    double for_steps = 0;
    for (int row = 0; row < args->batch; row++) {
        for_steps +=
            ceil(args->context * pow(growth, row / fmax(args->batch - 1, 1))) + FATA_BENCH_MARGIN;
    }
    return (int32_t)fmin(fmax(for_steps, args->prompt_tokens + FATA_BENCH_MARGIN), INT32_MAX);
}

static bool bench(const arguments *args) {
    arguments sized = *args;
    sized.kv_tokens = args->kv_tokens ? args->kv_tokens : needed_kv_tokens(args);
    sized.max_batch = args->max_batch ? args->max_batch : FATA_MAX_BATCH;
    fata_model *model = NULL;
    fata_sampling sampling = {.size = sizeof sampling};
    fata_benchmark b = {
        .size = sizeof b,
        .batch = args->batch,
        .context = args->context,
        .longest_context = args->longest_context,
        .prompt_tokens = args->prompt_tokens,
        .sampling = &sampling,
    };
    fata_error err;
    bool ok = open_model(&sized, &model) && sampling_apply(args, model, &sampling);
    if (ok) {
        const char *logged = fata_info(model)->fallback;
        ok = succeeded(fata_bench(model, &b, &err), &err);
        log_fallback(model, logged);
    }
    if (ok) {
        (args->json ? print_json : print_text)(fata_info(model), &b);
        ok = flush_stdout() && save_profile(args, model);
    }
    fata_model_close(model);
    return ok;
}

static const flag flags[] = {
    {"batch", 0, "B", "Requests side by side (default: 1)", flag_number, FIELD(batch), 1,
     FATA_MAX_BATCH},
    {"context", 0, "C", "Mean context of the timed steps (default: 512)", flag_number,
     FIELD(context), 1, MAX_TOKENS},
    {"longest-context", 0, "C", "Mix contexts, from --context up to this", flag_number,
     FIELD(longest_context), 1, MAX_TOKENS},
    {"prompt", 0, "N", "Tokens before the first token (default: 128; 0 skips)", flag_number,
     FIELD(prompt_tokens), 0, MAX_TOKENS},
    {"json", 0, NULL, "Print the figures as JSON", flag_switch, FIELD(json)},
    {0},
};

const command bench_command = {
    .name = "bench",
    .summary = "Time decoding against the device's memory bandwidth",
    .operands = {"MODEL"},
    .flags = flags,
    .groups = {&sampling_flags, &model_flags},
    .defaults = {.batch = 1, .context = 512, .prompt_tokens = 128},
    .run = bench,
};
