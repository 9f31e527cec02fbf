/* The public calls that read a chat's reply. */
#include "reply/reader.h"

#include <stdlib.h>

#include "api/arguments.h"
#include "engine/tokenizer.h"

struct fata_reader {
    reader reader;
    reader_setup setup; /* Zeroed in a twin, which borrows the first reader's. */
};

const fata_reply_form *fata_reply_form_of(const fata_tokenizer *t) {
    return t ? reply_form_spelling(t->form) : NULL;
}

bool fata_is_marker(const fata_tokenizer *t, int32_t token) {
    return t && layout_marker(reply_form_layout(t->form, true), token);
}

fata_status fata_reader_open(const fata_tokenizer *t, const fata_reader_options *options,
                             fata_reader **out, fata_error *err) {
    REQUIRE(out);
    *out = NULL;
    REQUIRE(t);
    fata_reader_options own;
    TRY(sized_read(&own, sizeof own, options, "fata_reader_options", err));
    fata_reader *r = xcalloc(1, sizeof *r);
    fata_status status = reader_setup_open(&r->setup, t->form, t->tokenizer, &own, err);
    if (status != FATA_OK) {
        fata_reader_close(r);
        return status;
    }
    reader_begin(&r->reader, &r->setup);
    *out = r;
    return FATA_OK;
}

fata_reader *fata_reader_twin(const fata_reader *first) {
    fata_reader *r = first ? xcalloc(1, sizeof *r) : NULL;
    if (r) {
        reader_begin(&r->reader, first->reader.setup);
    }
    return r;
}

void fata_reader_close(fata_reader *r) {
    if (r) {
        reader_free(&r->reader);
        reader_setup_close(&r->setup);
        free(r);
    }
}

void fata_reader_push(fata_reader *r, int32_t token, const char *text, size_t length) {
    if (r) {
        reader_push(&r->reader, token, (span){text, length});
    }
}

void fata_reader_finish(fata_reader *r) {
    if (r) {
        reader_finish(&r->reader);
    }
}

bool fata_reader_next(fata_reader *r, fata_event *event) {
    return r && event && reader_next(&r->reader, event);
}

fata_part fata_reader_part(const fata_reader *r) {
    return r ? reader_part(&r->reader) : FATA_PART_CONTENT;
}

int32_t fata_reader_matched_stop(const fata_reader *r) {
    return r && r->reader.has_stopped ? r->reader.matched_stop : -1;
}

bool fata_reader_stops_apply(fata_reader *r, int32_t token) {
    return !r || reader_stops_apply(&r->reader, token);
}
