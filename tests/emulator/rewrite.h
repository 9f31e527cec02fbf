/* Turns preprocessed CUDA into C++ for the host. */
#ifndef FATA_EMULATOR_REWRITE_H
#define FATA_EMULATOR_REWRITE_H

#include "base/strbuf.h"

/* `source` includes device/cuda.hpp. Lines keep their numbers. What cannot be translated becomes a
 * failing static_assert, so that the compiler says where it is. */
void rewrite_source(const char *source, strbuf *out);

#endif
