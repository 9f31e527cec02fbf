/* Ollama's own converter has written files that llama.cpp cannot read. They lack settings that
 * Ollama's code supplies, so running one as plain GGUF would give wrong answers. */
#ifndef FATA_GGUF_OLLAMA_H
#define FATA_GGUF_OLLAMA_H

#include "gguf/keys.h"

/* Records an error in the keys if the file is such a one. */
void gguf_refuse_ollama_dialect(gguf_keys *k);

#endif
