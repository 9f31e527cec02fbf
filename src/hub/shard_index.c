#include "hub/shard_index.h"

#include <stdlib.h>
#include <string.h>

#include "base/arena.h"

enum { SHARD_LIMIT = 10000 };

bool path_stays_inside(const char *path) {
    for (const char *p = path; *p; p++) {
        if ((unsigned char)*p < ' ') {
            return false;
        }
    }
    for (const char *part = path;;) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) {
            return false;
        }
        if (!part[length]) {
            return true;
        }
        part += length + 1;
    }
}

/* Keeps the list sorted and distinct. Returns false when it is full. */
static bool add_shard(checkpoint_index *index, const char *name) {
    int low = 0;
    for (int high = index->shard_count; low < high;) {
        int middle = (low + high) / 2;
        int order = strcmp(name, index->shards[middle]);
        if (order == 0) {
            return true;
        }
        if (order < 0) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    if (index->shard_count == SHARD_LIMIT) {
        return false;
    }
    for (int i = index->shard_count++; i > low; i--) {
        index->shards[i] = index->shards[i - 1];
    }
    index->shards[low] = name;
    return true;
}

static fata_status list_shards(const char *path, checkpoint_index *index, fata_error *err) {
    for (json_member m = {0}; json_next(index->weight_map, &m);) {
        size_t length = 0;
        const char *shard = json_string(m.value, &length);
        if (!shard || strlen(shard) != length) {
            return FAIL(err, FATA_INVALID, "%s: the shard of %.200s is not a file name", path,
                        m.key);
        }
        if (!path_stays_inside(shard)) {
            return FAIL(err, FATA_INVALID, "%s: shard '%.200s' is not a path inside the folder",
                        path, shard);
        }
        if (!add_shard(index, shard)) {
            return FAIL(err, FATA_INVALID, "%s names more than %d shards", path, SHARD_LIMIT);
        }
    }
    if (index->shard_count == 0) {
        return FAIL(err, FATA_INVALID, "%s: weight_map is missing or empty", path);
    }
    return FATA_OK;
}

fata_status checkpoint_index_open(const char *path, checkpoint_index *out, fata_error *err) {
    *out = (checkpoint_index){0};
    TRY(json_read_file(path, &out->root, err));
    out->weight_map = json_get(out->root, "weight_map");
    out->shards = xcalloc(SHARD_LIMIT, sizeof *out->shards);
    fata_status status = list_shards(path, out, err);
    if (status != FATA_OK) {
        checkpoint_index_close(out);
    }
    return status;
}

void checkpoint_index_close(checkpoint_index *index) {
    json_free(index->root);
    free(index->shards);
    *index = (checkpoint_index){0};
}
