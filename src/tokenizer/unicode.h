/* The tokenizer's view of Unicode's tables, through utf8proc. */
#ifndef FATA_TOKENIZER_UNICODE_H
#define FATA_TOKENIZER_UNICODE_H

#include "tokenizer/span.h"

/* \s and \w as Rust's regex crate has them. */
bool unicode_is_space(int32_t c);
bool unicode_is_word(int32_t c);

/* Appends the NFC form of `text`, in n log n time. */
fata_status unicode_append_nfc(span text, soft_buffer *out, fata_error *err);

#endif
