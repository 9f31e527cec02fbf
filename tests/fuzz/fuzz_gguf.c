/* A whole GGUF file, as a model, a tokenizer and a chat template. */
#include <stdlib.h>

#include "gguf/header.h"
#include "harness.h"
#include "weights.h"

void fuzz(part input) {
    static const char text[] = "ab <s>\xC3\xA9 1</s>";
    /* A file's image has room to spare, so only here do the sanitizers see a read past its end. */
    gguf_header header = {0};
    gguf_header_parse(input.at, input.length, input.length, &header, NULL);
    EXPECT(!header.wanted_bytes);
    gguf_header_free(&header);

    const char *path = put_file("model.gguf", input);
    read_weights(path);
    fata_tokenizer *t;
    fata_error err;
    int32_t *ids = NULL;
    size_t count;
    if (accepted(fata_tokenizer_open(path, NULL, NULL, &t, &err), err.message) &&
        accepted(fata_tokenize(t, text, sizeof text - 1, &ids, &count, &err), err.message)) {
        char *decoded;
        EXPECT(fata_detokenize(t, ids, count, true, &decoded, &count, NULL) == FATA_OK);
        fata_free(decoded);
    }
    fata_free(ids);
    fata_tokenizer_close(t);
}
