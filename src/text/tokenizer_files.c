#include "text/tokenizer_files.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "text/tokenizer_span.h"

enum { ESCAPE_BYTES = 6 };

/* U+FDD0 is a noncharacter, which Unicode sets aside for uses like this. */
static const char stand_in[] = "\xEF\xB7\x90";
static const char stand_in_escape[] = "\\ufdd0";
static const char nul_escape[] = "\\u0000";

/* Walks a JSON string from after its opening quote, and returns where it ends. */
static char *walk_string(char *at, bool replace_nuls, bool *replaced) {
    while (*at && *at != '"') {
        if (replace_nuls && strncmp(at, nul_escape, ESCAPE_BYTES) == 0) {
            memcpy(at, stand_in_escape, ESCAPE_BYTES);
            *replaced = true;
        }
        at += at[0] == '\\' && at[1] ? 2 : 1;
    }
    return *at ? at + 1 : at;
}

static fata_status protect_nul_keys(tokenizer_files *files, char *text, fata_error *err) {
    if (!strstr(text, nul_escape)) {
        return FATA_OK;
    }
    bool stand_in_is_taken = strstr(text, stand_in) || strcasestr(text, stand_in_escape);
    bool replaced = false;
    for (char *quote = strchr(text, '"'); quote;) {
        char *end = walk_string(quote + 1, false, &replaced);
        if (end[strspn(end, " \t\r\n")] == ':') {
            walk_string(quote + 1, true, &replaced);
        }
        quote = strchr(end, '"');
    }
    if (replaced && stand_in_is_taken) {
        return FAIL(err, FATA_UNSUPPORTED, "a vocab with both U+0000 and U+FDD0 is not supported");
    }
    files->nul_stand_in = replaced ? stand_in : NULL;
    return FATA_OK;
}

static fata_status read_main(tokenizer_files *files, fata_error *err) {
    fata_status status = FATA_OK;
    char *text = NULL;
    size_t length = 0;
    TRY(file_read_text(files->main.path, JSON_LIMIT_BYTES, &text, &length, err));
    /* Stricter than the parser's check, which lets surrogates and overlong forms by. */
    TRY_OR_DONE(span_check_utf8((span){text, length}, err));
    TRY_OR_DONE(protect_nul_keys(files, text, err));
    status = json_parse(text, length, &files->main.root, err);
done:
    free(text);
    return tokenizer_file_blame(&files->main, status, err);
}

static fata_status read_optional(arena *a, const char *folder, const char *name,
                                 tokenizer_file *file, fata_error *err) {
    file->path = arena_printf(a, "%s/%s", folder, name);
    return json_read_optional(file->path, &file->root, err);
}

fata_status tokenizer_files_read(tokenizer_files *files, const char *folder, fata_error *err) {
    arena *a = &files->arena;
    files->main.path = arena_printf(a, "%s/tokenizer.json", folder);
    TRY(read_main(files, err));
    TRY(read_optional(a, folder, "tokenizer_config.json", &files->config, err));
    TRY(read_optional(a, folder, "config.json", &files->model, err));
    if (!json_has(files->config.root, "added_tokens_decoder")) {
        TRY(read_optional(a, folder, "special_tokens_map.json", &files->special_map, err));
        TRY(read_optional(a, folder, "added_tokens.json", &files->legacy_added, err));
    }
    return FATA_OK;
}

void tokenizer_files_free(tokenizer_files *files) {
    json_free(files->main.root);
    json_free(files->config.root);
    json_free(files->model.root);
    json_free(files->special_map.root);
    json_free(files->legacy_added.root);
    arena_free(&files->arena);
}
