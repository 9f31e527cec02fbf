/* The tokenizer of a GGUF file, which gives the ids that llama.cpp does. */
#ifndef FATA_TOKENIZER_FROM_GGUF_H
#define FATA_TOKENIZER_FROM_GGUF_H

#include "tokenizer/tokenizer.h"

/* Fills a zeroed tokenizer. */
fata_status tokenizer_read_gguf(tokenizer *t, const char *path, fata_error *err);

#endif
