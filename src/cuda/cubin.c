/* The cubin cache. An entry is named by a hash of the source, the architecture and Fata's version,
 * so a hit needs no NVRTC. It is only ever a saving: an entry that is damaged or of another format
 * is compiled again, and a folder that cannot be written is passed over. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/hash.h"
#include "cuda/cuda.h"
#include "cuda/nvrtc.h"

/* Also rises when the compiler's options change. */
enum { FORMAT_VERSION = 1 };

/* The cubin and then the report follow. */
typedef struct {
    char magic[8];
    uint64_t version, cubin_bytes, report_bytes;
    uint64_t checksum; /* Of both. */
} entry_header;

static entry_header header_for(const char *body, size_t cubin_bytes, size_t report_bytes) {
    return (entry_header){"fatacub", FORMAT_VERSION, cubin_bytes, report_bytes,
                          hash_bytes(body, cubin_bytes + report_bytes, 0)};
}

static bool read_entry(const char *path, strbuf *cubin, strbuf *report) {
    mapped_file file;
    entry_header found;
    if (file_map(path, &file, NULL) != FATA_OK) {
        return false;
    }
    bool whole = file.size >= sizeof found;
    if (whole) {
        const char *body = file.bytes + sizeof found;
        size_t body_bytes = file.size - sizeof found;
        memcpy(&found, file.bytes, sizeof found);
        size_t cubin_bytes = found.cubin_bytes < body_bytes ? found.cubin_bytes : body_bytes;
        entry_header expected = header_for(body, cubin_bytes, body_bytes - cubin_bytes);
        whole = memcmp(&found, &expected, sizeof found) == 0;
        if (whole) {
            strbuf_append(cubin, body, cubin_bytes);
            strbuf_append(report, body + cubin_bytes, found.report_bytes);
        }
    }
    file_unmap(&file);
    return whole;
}

static void write_entry(const char *path, const strbuf *cubin, const strbuf *report) {
    entry_header header = {0};
    strbuf entry = {0};
    strbuf_append(&entry, (const char *)&header, sizeof header);
    strbuf_append(&entry, cubin->text, cubin->length);
    strbuf_append(&entry, report->text, report->length);
    header = header_for(entry.text + sizeof header, cubin->length, report->length);
    memcpy(entry.text, &header, sizeof header);
    file_write_atomic(path, entry.text, entry.length, NULL);
    strbuf_free(&entry);
}

fata_status cuda_compile(const cuda_device *device, const char *source, strbuf *cubin,
                         strbuf *report, fata_error *err) {
    char *folder = user_cache_path("fata/cubins");
    strbuf path = {0};
    strbuf code = {0};
    strbuf account = {0};
    size_t length = strlen(source);
    uint64_t seed = hash_bytes(FATA_VERSION, sizeof FATA_VERSION, 0);
    strbuf_printf(&path, "%s/sm_%d-%016" PRIx64 "%016" PRIx64, folder ? folder : "", device->arch,
                  hash_bytes(source, length, seed), hash_bytes(source, length, ~seed));
    fata_status status = FATA_OK;
    if (!folder || !read_entry(path.text, &code, &account)) {
        TRY_OR_DONE(nvrtc_compile(source, device->arch, &code, &account, err));
        if (folder && folder_make(folder, NULL) == FATA_OK) {
            write_entry(path.text, &code, &account);
        }
    }
    strbuf_append(cubin, code.text, code.length);
    if (report) {
        strbuf_append(report, account.text, account.length);
    }
done:
    free(folder);
    strbuf_free(&path);
    strbuf_free(&code);
    strbuf_free(&account);
    return status;
}
