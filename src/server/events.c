#include "server/events.h"

#include <event2/util.h>

#include "app/json_write.h"
#include "app/memory.h"

void random_id(char id[ID_BYTES]) {
    unsigned char bytes[ID_BYTES / 2];
    evutil_secure_rng_get_bytes(bytes, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) {
        snprintf(id + 2 * i, 3, "%02x", bytes[i]);
    }
}

static void append(strview *text, strview more) {
    char *bytes = must(realloc((char *)text->at, text->length + more.length + 1));
    memcpy(bytes + text->length, more.at, more.length);
    *text = (strview){bytes, text->length + more.length};
    bytes[text->length] = '\0';
}

void events_add(event_queue *q, fata_event_kind kind, strview text) {
    bool is_text =
        kind == FATA_EVENT_REASONING || kind == FATA_EVENT_CONTENT || kind == FATA_EVENT_ARGUMENTS;
    if (is_text && text.length == 0) {
        return;
    }
    if (kind == FATA_EVENT_CALL) {
        random_id(q->last_id);
        q->begun_calls++;
    }
    q->good_calls += kind == FATA_EVENT_CALL_END;
    if (!is_text || q->count == 0 || q->at[q->count - 1].kind != kind) {
        q->at = grow(q->at, q->count, &q->capacity, sizeof *q->at);
        q->at[q->count] = (reply_event){.kind = kind, .call = q->begun_calls - 1};
        memcpy(q->at[q->count++].id, q->last_id, ID_BYTES);
    }
    append(&q->at[q->count - 1].text, text);
    q->bytes += text.length;
}

void events_clear(event_queue *q) {
    for (int i = 0; i < q->count; i++) {
        free((char *)q->at[i].text.at);
    }
    q->count = 0;
    q->bytes = 0;
}

void events_free(event_queue *q) {
    events_clear(q);
    free(q->at);
}

bool events_have(const event_queue *q, fata_event_kind kind) {
    for (int i = 0; i < q->count; i++) {
        if (q->at[i].kind == kind) {
            return true;
        }
    }
    return false;
}

void events_put_text(FILE *out, const event_queue *q, fata_event_kind kind) {
    buffer joined = {0};
    for (int i = 0; i < q->count; i++) {
        if (q->at[i].kind == kind) {
            buffer_add(&joined, q->at[i].text);
        }
    }
    json_put_text(out, buffer_view(&joined));
    buffer_close(&joined);
}
