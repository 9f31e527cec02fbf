/* A safetensors file; or, if it begins with a brace, an index of shards. */
#include "checkpoint/safetensors.h"
#include "harness.h"
#include "hub/shard_index.h"

static void read_index(part text) {
    checkpoint_index index;
    fata_error err;
    if (accepted(checkpoint_index_open(put_file("index.json", text), &index, &err), err.message)) {
        for (int i = 0; i < index.shard_count; i++) {
            EXPECT(path_stays_inside(index.shards[i]));
        }
        checkpoint_index_close(&index);
    }
}

void fuzz(part input) {
    if (input.length && *input.at == '{') {
        read_index(input);
        return;
    }
    arena a = {0};
    safetensors_entry *entries;
    int count;
    fata_error err;
    if (accepted(safetensors_parse(&a, input.at, input.length, &entries, &count, &err),
                 err.message)) {
        const char *end = input.at + input.length;
        for (int i = count - 1; i >= 0; end = entries[i--].bytes) {
            EXPECT(entries[i].bytes > input.at && entries[i].bytes + entries[i].size == end);
        }
    }
    arena_free(&a);
}
