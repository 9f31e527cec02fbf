/* A letter for the endpoint (a second one makes the bytes 1 to 4 markers' tokens), a request's
 * body, and a model's reply. That is split into content, reasoning and calls, in which the sizes of
 * its pieces must change nothing. */
#include "harness.h"
#include "server/ollama/ollama.h"
#include "server/openai/openai.h"
#include "serving.h"

static bool same_text(buffer *a, buffer *b) {
    return slice_equals(text_view(a), text_view(b));
}

/* Each byte is a token. Those that may be markers end a piece, as they do in the server. */
static void push_pieces(splitter *s, slice reply, size_t most_bytes) {
    while (reply.length > 0) {
        size_t length = 0;
        while (length < reply.length && length < most_bytes &&
               marker_of(&s->rules->tokens, (unsigned char)reply.at[length]) == MARKS) {
            length++;
        }
        marker found = length ? MARKS : split_find_marker(s, (unsigned char)*reply.at);
        length += length == 0;
        if (found < MARKS) {
            split_push_marker(s, found);
        } else {
            split_push(s, (slice){reply.at, length});
        }
        reply = slice_from(reply, length);
    }
}

static void check_splitting(const split_rules *rules, slice reply) {
    splitter whole = split_new(rules);
    splitter pieces = split_new(rules);
    push_pieces(&whole, reply, reply.length);
    push_pieces(&pieces, reply, 1);
    split_finish(&whole);
    split_finish(&pieces);
    EXPECT(same_text(&whole.content, &pieces.content));
    EXPECT(same_text(&whole.reasoning, &pieces.reasoning));
    EXPECT(whole.call_count == pieces.call_count);
    split_free(&whole);
    split_free(&pieces);
}

void fuzz(part input) {
    static const endpoint *const kinds[] = {&openai_chat, &openai_completion, &ollama_chat,
                                            &ollama_generate};
    part letter = next_part(&input);
    part body = next_part(&input);
    unsigned place = letter.length ? (unsigned)(*letter.at - 'a') : 0;
    service s = *small_service();
    s.form = (call_form)(place / 4 % (CALLS_LLAMA + 1));
    if (letter.length > 1) {
        s.markers = (marker_tokens){{1, 2, 3, 4}};
    }
    problem p = {0};
    order o;
    order_open(&o);
    fields request = {.object = document_parse((slice){body.at, body.length}, "the body", &p),
                      .problem = &p};
    bool is_good = request.object && kinds[place % 4]->read(&o, &s, &request);
    json_object_put(request.object);
    EXPECT(is_good == accepted(p.status, p.message));
    if (is_good) {
        check_splitting(&o.split, (slice){input.at, input.length});
    }
    if (is_good && o.grammar.root) {
        buffer reply = {0};
        draw_reply(&o.grammar, body.length, &reply);
        check_splitting(&o.split, text_view(&reply));
        buffer_close(&reply);
    }
    order_close(&o);
}
