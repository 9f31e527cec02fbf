/* fata logits: the logits after each of the given tokens, as a NumPy file. */
#include <stdlib.h>

#include "app/log.h"
#include "cli/commands/commands.h"
#include "cli/io.h"
#include "cli/model.h"

/* Returns how many ids `list` has, or 0 if it is malformed. `ids` may be NULL. */
static size_t scan_ids(const char *list, int32_t *ids) {
    size_t count = 0;
    for (int32_t id = 0; scan_number(&list, &id); list++) {
        if (ids) {
            ids[count] = id;
        }
        count++;
        if (*list != ',') {
            return *list ? 0 : count;
        }
    }
    return 0;
}

static bool save_npy(const char *path, const float *values, size_t rows, size_t columns) {
    /* Format 1.0: the magic, the header's length, and a header padded so the data is aligned. */
    enum { PREFIX_BYTES = 10, HEADER_BYTES = 128 - PREFIX_BYTES };
    static const unsigned char prefix[PREFIX_BYTES] = {0x93, 'N', 'U', 'M',          'P',
                                                       'Y',  1,   0,   HEADER_BYTES, 0};
    FILE *file = file_create(path);
    if (!file) {
        return false;
    }
    char header[HEADER_BYTES];
    snprintf(header, sizeof header, "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu, %zu)}",
             rows, columns);
    fwrite(prefix, 1, sizeof prefix, file);
    fprintf(file, "%-*s\n", HEADER_BYTES - 1, header);
    fwrite(values, columns * sizeof *values, rows, file);
    return file_finish(file, path);
}

static bool logits(const arguments *args) {
    fata_model *model = NULL;
    if (!open_model(args, &model)) {
        return false;
    }
    size_t count = scan_ids(args->tokens, NULL);
    size_t vocabulary = (size_t)fata_info(model)->vocabulary;
    int32_t *ids = calloc(count, sizeof *ids);
    float *values = calloc(count, vocabulary * sizeof *values);
    fata_error err;
    bool ok = ((ids && values) || FAILURE("out of memory for the logits of %zu tokens", count)) &&
              succeeded(fata_logits(model, ids, scan_ids(args->tokens, ids), values, &err), &err) &&
              save_npy(args->output, values, count, vocabulary) && save_profile(args, model);
    free(values);
    free(ids);
    fata_model_close(model);
    return ok;
}

static bool check(const arguments *args) {
    if (!args->tokens || !args->output) {
        return FAILURE("logits needs %s", args->tokens ? "-o FILE" : "--tokens IDS");
    }
    return scan_ids(args->tokens, NULL) > 0 ||
           FAILURE("--tokens is '%s'; expected token ids and commas, as 1,2,3", args->tokens);
}

static const flag flags[] = {
    {"tokens", 0, "IDS", "The token ids, as 1,2,3", flag_text, FIELD(tokens)},
    {"output", 'o', "FILE", "The .npy file: float32 [tokens, vocabulary]", flag_text,
     FIELD(output)},
    {0},
};

const command logits_command = {
    .name = "logits",
    .summary = "Write the logits after each token as a NumPy file",
    .operands = {"MODEL"},
    .flags = flags,
    .groups = {&model_flags},
    .check = check,
    .run = logits,
};
