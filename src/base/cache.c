#include "base/cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/hash.h"

/* The limits apply to each kind of entry. The count keeps a scan of the folder to milliseconds. */
enum { MOST_BYTES = 512 << 20, MOST_ENTRIES = 4096 };
enum { NAME_DIGITS = 32 };

/* An entry's file is this header, followed by its parts with no padding. */
typedef struct {
    char magic[8];
    uint64_t version;
    uint64_t part_bytes[CACHE_PARTS];
    uint64_t checksum; /* Of the parts. */
} entry_header;

static const char MAGIC[8] = "fata 1\n";

/* Writes the entry's path. Returns the length of its folder's part, or 0 if the user has no cache
 * folder. */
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

static bool is_whole(const char *bytes, size_t size, int version, entry_header *header) {
    if (size < sizeof *header) {
        return false;
    }
    memcpy(header, bytes, sizeof *header);
    size_t body_bytes = size - sizeof *header;
    size_t left = body_bytes;
    for (int i = 0; i < CACHE_PARTS; i++) {
        if (header->part_bytes[i] > left) {
            return false;
        }
        left -= header->part_bytes[i];
    }
    return left == 0 && memcmp(header->magic, MAGIC, sizeof MAGIC) == 0 &&
           header->version == (uint64_t)version &&
           header->checksum == hash_bytes(bytes + sizeof *header, body_bytes, 0);
}

bool cache_read(const cache_entry *entry) {
    strbuf path = {0};
    char *bytes = NULL;
    size_t size = 0;
    entry_header header;
    bool hit = find_path(entry, &path) &&
               file_read(path.text, MOST_BYTES, &bytes, &size, NULL) == FATA_OK &&
               is_whole(bytes, size, entry->version, &header);
    size_t at = sizeof header;
    for (int i = 0; hit && i < CACHE_PARTS && entry->parts[i]; i++) {
        strbuf_append(entry->parts[i], bytes + at, header.part_bytes[i]);
        at += header.part_bytes[i];
    }
    if (hit) {
        utimensat(AT_FDCWD, path.text, NULL, 0);
    }
    free(bytes);
    strbuf_free(&path);
    return hit;
}

typedef struct {
    const char *name;
    int64_t used_ns, bytes;
} stored_entry;

static int compare_newest_first(const void *left, const void *right) {
    const stored_entry *a = left;
    const stored_entry *b = right;
    return a->used_ns != b->used_ns ? (a->used_ns > b->used_ns ? -1 : 1) : strcmp(a->name, b->name);
}

/* Removes the least recently used entries that exceed the limits. No lock is needed: an entry that
 * another process removes is a miss, and one that is open stays readable. Temporary files of a
 * killed writer age out like any entry. */
static void trim(const char *folder) {
    DIR *listing = opendir(folder);
    if (!listing) {
        return;
    }
    arena a = {0};
    LIST(stored_entry) entries = {0};
    for (const struct dirent *file = readdir(listing); file; file = readdir(listing)) {
        struct stat info;
        if (strspn(file->d_name, "0123456789abcdef") == NAME_DIGITS &&
            fstatat(dirfd(listing), file->d_name, &info, AT_SYMLINK_NOFOLLOW) == 0) {
            stored_entry e = {arena_printf(&a, "%s", file->d_name),
                              info.st_mtim.tv_sec * 1000000000LL + info.st_mtim.tv_nsec,
                              info.st_size};
            LIST_PUSH(&a, entries, e);
        }
    }
    if (entries.count) {
        qsort(entries.at, (size_t)entries.count, sizeof *entries.at, compare_newest_first);
    }
    int64_t bytes = 0;
    for (int i = 0; i < entries.count; i++) {
        bytes += entries.at[i].bytes;
        if (i >= MOST_ENTRIES || bytes > MOST_BYTES) {
            unlinkat(dirfd(listing), entries.at[i].name, 0);
        }
    }
    arena_free(&a);
    closedir(listing);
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
            path.text[folder_end] = '\0';
            trim(path.text);
        }
    }
    strbuf_free(&path);
    strbuf_free(&bytes);
}
