#include "gguf/file.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/util.h"
#include "gguf/file_names.h"

fata_status gguf_check_magic(const char *path, fata_error *err) {
    opened_file file;
    char magic[sizeof GGUF_MAGIC] = "";
    TRY(file_open(path, &file, err));
    fata_status status = file_read_at(&file, 0, MIN(strlen(GGUF_MAGIC), file.size), magic, err);
    file_close(&file);
    if (status == FATA_OK && strcmp(magic, GGUF_MAGIC) != 0 && !gguf_has_extension(path)) {
        return FAIL(err, FATA_INVALID,
                    "%s is a file, but not GGUF; give safetensors weights as their folder", path);
    }
    return status;
}

fata_status gguf_blame(const char *path, fata_status status, fata_error *err) {
    if (status != FATA_OK) {
        error_prefix(err, "%s", path);
    }
    return status;
}

static fata_status add_shard(gguf_file *f, const char *path, fata_error *err) {
    gguf_shard *s = ARENA_NEW(&f->arena, gguf_shard, 1);
    const file_image *m = &s->image;
    TRY(file_image_open(path, &s->image, err));
    LIST_PUSH(&f->arena, f->shards, s);
    for (size_t known = 0;; known = s->header.wanted_bytes) {
        TRY(gguf_blame(path, gguf_header_parse(m->bytes, known, m->file.size, &s->header, err),
                       err));
        if (!s->header.wanted_bytes) {
            return FATA_OK;
        }
        TRY(file_image_fill(m, m->bytes + known, s->header.wanted_bytes - known, NULL, err));
    }
}

/* Checks that the last shard that was opened is what its name says. */
static fata_status check_place(gguf_file *f, int count, fata_error *err) {
    const gguf_shard *s = f->shards.at[f->shards.count - 1];
    gguf_keys k = gguf_keys_of(&s->header, &f->arena);
    int64_t number = gguf_count(&k, "split.no", 0) + 1;
    int64_t stated = MAX(gguf_count(&k, "split.count", 1), 1);
    if (number != f->shards.count || stated != count) {
        gguf_fail(&k, FATA_INVALID,
                  "this is shard %" PRId64 " of %" PRId64 ", so its name must end in -%05" PRId64
                  "-of-%05" PRId64 ".gguf",
                  number, stated, number, stated);
    }
    return gguf_blame(s->image.file.path, gguf_keys_check(&k, err), err);
}

static fata_status open_shards(gguf_file *f, const char *path, fata_error *err) {
    name_list paths;
    TRY(gguf_list_shards(&f->arena, path, &paths, err));
    int count = paths.count;
    int64_t tensors = 0;
    for (int i = 0; i < count; i++) {
        const char *own = paths.at[i];
        if (count > 1 && !path_is_taken(own)) {
            return FAIL(err, FATA_IO, "shard %s is missing", own);
        }
        TRY(add_shard(f, own, err));
        TRY(check_place(f, count, err));
        tensors += f->shards.at[i]->header.tensors.count;
    }
    f->path = f->shards.at[0]->image.file.path;
    f->keys = gguf_keys_of(&f->shards.at[0]->header, &f->arena);
    int64_t stated = count > 1 ? gguf_count(&f->keys, "split.tensors.count", tensors) : tensors;
    if (stated != tensors || tensors > GGUF_MAX_TENSORS) {
        gguf_fail(&f->keys, FATA_INVALID,
                  "its shards have %" PRId64 " tensors, expected %" PRId64 " and at most %d",
                  tensors, stated, GGUF_MAX_TENSORS);
    }
    return gguf_check_keys(f, err);
}

fata_status gguf_open(const char *path, gguf_file **out, fata_error *err) {
    *out = xcalloc(1, sizeof **out);
    fata_status status = open_shards(*out, path, err);
    if (status != FATA_OK) {
        gguf_close(*out);
        *out = NULL;
    }
    return status;
}

void gguf_close(gguf_file *f) {
    if (!f) {
        return;
    }
    for (int i = 0; i < f->shards.count; i++) {
        gguf_header_free(&f->shards.at[i]->header);
        file_image_close(&f->shards.at[i]->image);
    }
    arena_free(&f->arena);
    free(f);
}

fata_status gguf_check_keys(const gguf_file *f, fata_error *err) {
    return gguf_blame(f->path, gguf_keys_check(&f->keys, err), err);
}

const gguf_tensor *gguf_tensor_named(const gguf_file *f, const char *name,
                                     const file_image **image) {
    for (int i = 0; i < f->shards.count; i++) {
        const gguf_tensor *t = gguf_find_tensor(&f->shards.at[i]->header, name);
        if (t && image) {
            *image = &f->shards.at[i]->image;
        }
        if (t) {
            return t;
        }
    }
    return NULL;
}
