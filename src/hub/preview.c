#include "hub/preview.h"

#include <stdlib.h>

#include "base/util.h"
#include "gguf/architectures.h"

typedef struct {
    const hub_file *file;
    fata_progress_fn progress;
    void *user;
    char *bytes; /* Has room for what the header wants. */
    int64_t size;
    gguf_header header;
    fata_status verdict; /* Of parsing, which has ended once the header wants no more. */
    fata_error error;
} preview;

static void parse(preview *p) {
    p->verdict =
        gguf_header_parse(p->bytes, (size_t)p->size, (size_t)p->file->size, &p->header, &p->error);
    size_t wanted = p->header.wanted_bytes;
    char *grown = wanted ? realloc(p->bytes, wanted) : p->bytes;
    if (wanted && !grown) {
        p->verdict = FAIL(&p->error, FATA_NO_MEMORY, "no host memory for %zu bytes", wanted);
        p->header.wanted_bytes = 0;
    } else {
        p->bytes = grown;
    }
}

static fata_status receive(void *user, const http_response *response, const char *bytes,
                           size_t size, fata_error *err) {
    preview *p = user;
    if (!size && p->progress && !p->progress(p->user, p->file->name, 0, p->file->size)) {
        return FAIL(err, FATA_CANCELLED, "the download of %s was cancelled", p->file->name);
    }
    if (size && response->body_bytes == 0 && response->code != 206) {
        p->size = 0;
    }
    while (size && p->header.wanted_bytes) {
        size_t count = MIN(size, p->header.wanted_bytes - (size_t)p->size);
        memcpy(p->bytes + p->size, bytes, count);
        p->size += (int64_t)count;
        bytes += count;
        size -= count;
        if ((size_t)p->size == p->header.wanted_bytes) {
            parse(p);
        }
    }
    return p->header.wanted_bytes ? FATA_OK : FAIL(err, FATA_CANCELLED, "the header is read");
}

static fata_status check(const preview *p, bool is_first, fata_error *err) {
    if (p->verdict != FATA_OK) {
        return FAIL(err, p->verdict, "%s", p->error.message);
    }
    const gguf_architecture *architecture;
    TRY(is_first ? gguf_find_architecture(&p->header, &architecture, err) : FATA_OK);
    return gguf_check_types(&p->header, err);
}

fata_status preview_gguf(hub_remote *remote, const hub_file *file, bool is_first,
                         fata_progress_fn progress, void *user, fata_error *err) {
    preview p = {file, progress, .user = user};
    parse(&p);
    fata_status status = p.header.wanted_bytes
                             ? hub_remote_read(remote, file, &(hub_sink){receive, &p, &p.size}, err)
                             : FATA_OK;
    if (!p.header.wanted_bytes) {
        status = gguf_blame(file->name, check(&p, is_first, err), err);
    }
    gguf_header_free(&p.header);
    free(p.bytes);
    return status;
}
