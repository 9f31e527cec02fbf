#include "base/cache.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/hash.h"

/* The parts follow, end to end. */
typedef struct {
    char magic[8];
    uint64_t version;
    uint64_t part_bytes[CACHE_PARTS];
    uint64_t checksum; /* Of the parts. */
} entry_header;

static const char MAGIC[8] = "fata 1\n";

/* Returns where the folder's name ends in the path, or 0 if there is no cache folder. */
static size_t find_path(const cache_entry *entry, strbuf *path) {
    char *root = user_cache_path("fata");
    if (!root) {
        return 0;
    }
    const strbuf *key = entry->key;
    uint64_t seed = hash_bytes(FATA_VERSION, sizeof FATA_VERSION, 0);
    strbuf_printf(path, "%s/%s", root, entry->kind);
    size_t folder_end = path->length;
    strbuf_printf(path, "/%016" PRIx64 "%016" PRIx64, hash_bytes(key->text, key->length, seed),
                  hash_bytes(key->text, key->length, ~seed));
    free(root);
    return folder_end;
}

static bool is_whole(const mapped_file *file, int version, entry_header *header) {
    if (file->size < sizeof *header) {
        return false;
    }
    memcpy(header, file->bytes, sizeof *header);
    size_t body_bytes = file->size - sizeof *header;
    size_t left = body_bytes;
    for (int i = 0; i < CACHE_PARTS; i++) {
        if (header->part_bytes[i] > left) {
            return false;
        }
        left -= header->part_bytes[i];
    }
    return left == 0 && memcmp(header->magic, MAGIC, sizeof MAGIC) == 0 &&
           header->version == (uint64_t)version &&
           header->checksum == hash_bytes(file->bytes + sizeof *header, body_bytes, 0);
}

bool cache_read(const cache_entry *entry) {
    strbuf path = {0};
    mapped_file file = {0};
    entry_header header;
    bool hit = find_path(entry, &path) && file_map(path.text, &file, NULL) == FATA_OK &&
               is_whole(&file, entry->version, &header);
    size_t at = sizeof header;
    for (int i = 0; hit && i < CACHE_PARTS && entry->parts[i]; i++) {
        strbuf_append(entry->parts[i], file.bytes + at, header.part_bytes[i]);
        at += header.part_bytes[i];
    }
    file_unmap(&file);
    strbuf_free(&path);
    return hit;
}

void cache_write(const cache_entry *entry) {
    entry_header header = {.version = (uint64_t)entry->version};
    strbuf bytes = {0};
    strbuf_append(&bytes, (const char *)&header, sizeof header);
    for (int i = 0; i < CACHE_PARTS && entry->parts[i]; i++) {
        header.part_bytes[i] = entry->parts[i]->length;
        strbuf_append(&bytes, entry->parts[i]->text, entry->parts[i]->length);
    }
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    header.checksum = hash_bytes(bytes.text + sizeof header, bytes.length - sizeof header, 0);
    memcpy(bytes.text, &header, sizeof header);
    strbuf path = {0};
    size_t folder_end = find_path(entry, &path);
    if (folder_end) {
        path.text[folder_end] = '\0';
        bool made = folder_make(path.text, NULL) == FATA_OK;
        path.text[folder_end] = '/';
        if (made) {
            file_write_atomic(path.text, bytes.text, bytes.length, NULL);
        }
    }
    strbuf_free(&path);
    strbuf_free(&bytes);
}
