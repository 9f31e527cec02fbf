#include "tokenizer/files.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/util.h"
#include "tokenizer/span.h"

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

static fata_status read_with_vocab(tokenizer_files *files, tokenizer_file *file, fata_error *err) {
    fata_status status = FATA_OK;
    char *text = NULL;
    size_t length = 0;
    TRY(file_read_text(file->path, JSON_LIMIT_BYTES, &text, &length, err));
    /* Stricter than the parser's check, which lets surrogates and overlong forms by. */
    TRY_OR_DONE(span_check_utf8((span){text, length}, err));
    TRY_OR_DONE(protect_nul_keys(files, text, err));
    status = json_parse(text, length, &file->root, err);
done:
    free(text);
    return tokenizer_file_blame(file, status, err);
}

static fata_status read_merges(tokenizer_file *file, fata_error *err) {
    fata_status status = FATA_OK;
    char *text = NULL;
    size_t length = 0;
    strbuf list = {0};
    TRY(file_read_text(file->path, JSON_LIMIT_BYTES, &text, &length, err));
    TRY_OR_DONE(span_check_utf8((span){text, length}, err));
    strbuf_puts(&list, "[");
    for (size_t at = 0; at < length; at++) {
        span line = {text + at, strcspn(text + at, "\r\n")};
        if (line.length > 0 && !span_starts_with(line, span_of("#version"))) {
            strbuf_puts(&list, list.length > 1 ? "," : "");
            json_write_string(&list, line.at, line.length);
        }
        at += line.length;
    }
    strbuf_puts(&list, "]");
    status = json_parse(list.text, list.length, &file->root, err);
done:
    strbuf_free(&list);
    free(text);
    return tokenizer_file_blame(file, status, err);
}

static fata_status refuse_folder(arena *a, const char *folder, fata_error *err) {
    static const char *const other_formats[] = {"tokenizer.model", "tekken.json"};
    for (int i = 0; i < COUNT_OF(other_formats); i++) {
        if (file_exists(arena_printf(a, "%s/%s", folder, other_formats[i]))) {
            return FAIL(err, FATA_UNSUPPORTED,
                        "%s has its tokenizer only as %s; load it with transformers' "
                        "AutoTokenizer, whose save_pretrained writes a tokenizer.json",
                        folder, other_formats[i]);
        }
    }
    return FAIL(err, FATA_IO,
                "the folder has no tokenizer: neither %s/tokenizer.json nor vocab.json with "
                "merges.txt; copy its files from the model that this one was made from",
                folder);
}

static fata_status read_vocabulary(tokenizer_files *files, const char *folder, fata_error *err) {
    arena *a = &files->arena;
    files->main.path = arena_printf(a, "%s/tokenizer.json", folder);
    files->vocab.path = arena_printf(a, "%s/vocab.json", folder);
    files->merges.path = arena_printf(a, "%s/merges.txt", folder);
    if (path_is_taken(files->main.path)) {
        return read_with_vocab(files, &files->main, err);
    }
    if (!path_is_taken(files->vocab.path) || !path_is_taken(files->merges.path)) {
        return refuse_folder(a, folder, err);
    }
    files->main.path = arena_printf(a, "%s and merges.txt", files->vocab.path);
    TRY(read_with_vocab(files, &files->vocab, err));
    return read_merges(&files->merges, err);
}

/* The settings that would change the tokens or the text, and that are not applied. */
static fata_status check_config(const tokenizer_file *config, fata_error *err) {
    static const char versions[] = "fast_tokenizer_files";
    static const char clean_up[] =
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    const char *key = NULL;
    if (json_count(json_get(config->root, versions)) > 0) {
        key = versions;
    } else if (json_flag(json_get(config->root, clean_up), false) &&
               json_flag(json_get(config->root, "clean_up_tokenization_spaces"), false)) {
        key = clean_up;
    }
    return key ? FAIL(err, FATA_UNSUPPORTED, "%s: %s is not supported", config->path, key)
               : FATA_OK;
}

static fata_status read_optional(arena *a, const char *folder, const char *name,
                                 tokenizer_file *file, fata_error *err) {
    file->path = arena_printf(a, "%s/%s", folder, name);
    return json_read_optional(file->path, &file->root, err);
}

fata_status tokenizer_files_read(tokenizer_files *files, const char *folder, fata_error *err) {
    arena *a = &files->arena;
    TRY(read_vocabulary(files, folder, err));
    TRY(read_optional(a, folder, "tokenizer_config.json", &files->config, err));
    TRY(check_config(&files->config, err));
    TRY(read_optional(a, folder, "config.json", &files->model, err));
    if (!json_has(files->config.root, "added_tokens_decoder")) {
        TRY(read_optional(a, folder, "special_tokens_map.json", &files->special_map, err));
        TRY(read_optional(a, folder, "added_tokens.json", &files->legacy_added, err));
    }
    return FATA_OK;
}

void tokenizer_files_free(tokenizer_files *files) {
    json_free(files->main.root);
    json_free(files->vocab.root);
    json_free(files->merges.root);
    json_free(files->config.root);
    json_free(files->model.root);
    json_free(files->special_map.root);
    json_free(files->legacy_added.root);
    arena_free(&files->arena);
}
