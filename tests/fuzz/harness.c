#include "harness.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/strbuf.h"

enum { OUTCOMES = 1 << 12, MOST_TENSOR_BYTES = 1 << 16 };

/* libFuzzer counts a new kind of message as new coverage. A build by GCC gives it no other. */
__attribute__((section("__libfuzzer_extra_counters"), used)) static uint8_t outcomes[OUTCOMES];

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz((part){(const char *)data, size});
    return 0;
}

part next_part(part *rest) {
    static const char separator[] = "\n====\n";
    const char *end = memmem(rest->at, rest->length, separator, strlen(separator));
    part first = {rest->at, end ? (size_t)(end - rest->at) : rest->length};
    size_t taken = first.length + (end ? strlen(separator) : 0);
    *rest = (part){rest->at + taken, rest->length - taken};
    return first;
}

void give_up(const char *why) {
    fprintf(stderr, "failed: %s\n", why);
    abort();
}

bool accepted(int64_t status, const char *message) {
    uint32_t kind = 0;
    if (status != FATA_OK) {
        EXPECT(*message);
        if (getenv("FATA_FUZZ_SEEDS")) {
            give_up(message);
        }
        const char *path = strstr(message, scratch_folder());
        for (const char *c = path ? path + strlen(scratch_folder()) : message; *c; c++) {
            kind = *c >= 'a' && *c <= 'z' ? 31 * kind + (unsigned char)*c : kind;
        }
    }
    outcomes[kind % OUTCOMES] = 1;
    return status == FATA_OK;
}

static void remove_scratch(void) {
    DIR *listing = opendir(scratch_folder());
    EXPECT(listing);
    for (const struct dirent *file = readdir(listing); file; file = readdir(listing)) {
        unlinkat(dirfd(listing), file->d_name, 0);
    }
    closedir(listing);
    rmdir(scratch_folder());
}

const char *scratch_folder(void) {
    static char folder[] = "/tmp/fata-fuzz-XXXXXX";
    static bool is_made;
    if (!is_made) {
        is_made = mkdtemp(folder) != NULL;
        EXPECT(is_made && atexit(remove_scratch) == 0);
    }
    return folder;
}

const char *put_file(const char *name, part content) {
    static char path[128];
    snprintf(path, sizeof path, "%s/%s", scratch_folder(), name);
    unlink(path);
    if (content.length) {
        FILE *file = fopen(path, "wb");
        EXPECT(file && fwrite(content.at, content.length, 1, file) == 1 && fclose(file) == 0);
    }
    return path;
}

/* Adds one line's entry to the header, and returns the tensor's bytes. */
static size_t add_entry(strbuf *header, char *line, size_t offset) {
    const char *name = strsep(&line, " ");
    const char *type = line ? strsep(&line, " ") : "";
    size_t bytes = strstr(type, "32") ? 4 : strstr(type, "16") ? 2 : 1;
    strbuf_printf(header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", name, type);
    for (const char *comma = ""; line; comma = ",") {
        size_t extent = strtoul(strsep(&line, " "), NULL, 10);
        extent = bytes && extent <= MOST_TENSOR_BYTES / bytes ? extent : 1;
        bytes *= extent;
        strbuf_printf(header, "%s%zu", comma, extent);
    }
    strbuf_printf(header, "],\"data_offsets\":[%zu,%zu]}", offset, offset + bytes);
    return bytes;
}

void put_tensors(const char *name, part list, part pattern) {
    arena a = {0};
    strbuf file = {0};
    strbuf data = {0};
    uint64_t header_bytes = 0;
    strbuf_append(&file, (const char *)&header_bytes, sizeof header_bytes);
    strbuf_puts(&file, "{\"__metadata__\":{}");
    pattern = pattern.length ? pattern : (part){"", 1};
    for (char *lines = arena_strndup(&a, list.at, list.length); lines;) {
        size_t end = data.length + add_entry(&file, strsep(&lines, "\n"), data.length);
        while (data.length < end) {
            strbuf_append(&data, pattern.at, pattern.length);
        }
        strbuf_truncate(&data, end);
    }
    strbuf_puts(&file, "}");
    header_bytes = file.length - sizeof header_bytes;
    memcpy(file.text, &header_bytes, sizeof header_bytes);
    strbuf_append(&file, data.text, data.length);
    put_file(name, (part){file.text, file.length});
    strbuf_free(&data);
    strbuf_free(&file);
    arena_free(&a);
}
