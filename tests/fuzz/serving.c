#include "serving.h"

#include "base/random.h"
#include "grammar/matcher.h"
#include "harness.h"

enum { BYTE_TOKENS = 256, REPLY_TOKENS = 48 };

static void open_small_model(served_model *s) {
    static const char config[] = "{\"model_type\": \"gpt2\", \"n_embd\": 8, \"n_head\": 1, "
                                 "\"n_layer\": 1, \"vocab_size\": 256}";
    static const char template[] = "{% for m in messages %}{{ m | tojson }}{% endfor %}{{ cue }}";
    char name[128];
    snprintf(name, sizeof name, "random:%s",
             put_file("config.json", (part){config, strlen(config)}));
    fata_model_options options = {.size = sizeof options, .device = "cpu", .threads = 1};
    fata_tokenizer *t;
    EXPECT(fata_model_open(name, &options, &s->model, NULL) == FATA_OK);
    EXPECT(fata_tokenizer_open(name, NULL, NULL, &t, NULL) == FATA_OK);
    EXPECT(fata_set_chat_template(t, template, strlen(template), NULL) == FATA_OK);
    s->tokenizer = t;
    s->traits = traits_find(t);
    traits_find_efforts(&s->traits, t);
    s->store = store_new();
}

const served_model *small_model(void) {
    static served_model s = {.name = "small", .checks_name = true, .thinks = true};
    if (!s.model) {
        open_small_model(&s);
    }
    return &s;
}

/* Half of the time one that closes something, so that replies end. -1 if none is allowed. */
static int32_t draw_token(const uint32_t *mask, uint64_t draw) {
    static const char closers[] = "\"]}";
    int32_t first = draw & BYTE_TOKENS ? closers[draw % 3] : (int32_t)(draw % BYTE_TOKENS);
    for (int32_t i = 0; i < BYTE_TOKENS; i++) {
        int32_t token = (first + i) % BYTE_TOKENS;
        if (mask[token / 32] >> token % 32 & 1) {
            return token;
        }
    }
    return -1;
}

bool draw_reply(fata_grammar *g, uint64_t seed, buffer *out) {
    matcher *m = matcher_new(g);
    bool has_ended = false;
    for (uint64_t i = 0; i < REPLY_TOKENS; i++) {
        uint32_t mask[BYTE_TOKENS / 32] = {0};
        bool may_end = false;
        matcher_mask(m, mask, BYTE_TOKENS, &may_end, NULL);
        int32_t token = draw_token(mask, random_bits(seed, i));
        if (token < 0) {
            has_ended = may_end;
            break;
        }
        matcher_accept(m, token);
        fputc(token, buffer_stream(out));
    }
    matcher_free(m);
    return has_ended;
}
