/* Reproduces the tokenizer classes of transformers 5, such as Qwen2Tokenizer. AutoTokenizer picks a
 * class, and most classes take only the vocabulary, merges and post-processor from tokenizer.json,
 * and define the other components themselves. */
#ifndef FATA_TOKENIZER_CLASS_H
#define FATA_TOKENIZER_CLASS_H

#include "tokenizer/added_tokens.h"
#include "tokenizer/files.h"

/* The roles of special tokens, in the order in which transformers adds them. */
typedef enum {
    ROLE_BOS,
    ROLE_EOS,
    ROLE_UNK,
    ROLE_SEP,
    ROLE_PAD,
    ROLE_CLS,
    ROLE_MASK,
    /* Code Llama's, for filling in the middle of a text. */
    ROLE_PREFIX,
    ROLE_MIDDLE,
    ROLE_SUFFIX,
    ROLE_EOT,
    ROLE_FILL,
    ROLE_COUNT
} token_role;

typedef struct {
    const char *name;
    /* Appends the class's components and BPE options, as a tokenizer.json would give them. NULL for
     * the class that takes the file as it is. */
    void (*write_components)(strbuf *out, const json *config);
    const char *default_tokens[ROLE_COUNT];
    bool is_sentencepiece;
    bool adds_bos;             /* Adds BOS, whatever the file's post-processor does. */
    bool bpe_has_unk;          /* BPE uses the token of ROLE_UNK. */
    bool resets_special_flags; /* Special tokens lose lstrip and the like. */
} tokenizer_class;

extern const char qwen2_words[], tekken_words[];

/* These append components as write_components does. The regexes, which end in NULL, split the text
 * in turn. `prefix_space` puts a space before the text; SentencePiece does so after each added
 * token too. */
void write_byte_level_components(strbuf *out, const char *const *regexes, bool nfc,
                                 bool prefix_space);
void write_sentencepiece_components(strbuf *out, bool prefix_space);

fata_status tokenizer_class_choose(const tokenizer_files *files, const tokenizer_class **out,
                                   fata_error *err);

/* The regex that replaces the pre-tokenizer's first operation if "fix_mistral_regex" applies, or
 * else NULL. */
const char *tokenizer_class_fixed_regex(const tokenizer_files *files, int vocab_size);

/* The token in this role, borrowed from the files or the class. `text.at` is NULL if none is. */
fata_status tokenizer_class_role(const tokenizer_class *c, const tokenizer_files *files,
                                 token_role role, added_token *out, fata_error *err);

/* Adds to `set` every token that the files and the class name. Those that have a role are also
 * appended to `named`, as members of a JSON object with a comma after each. */
fata_status tokenizer_class_add_tokens(const tokenizer_class *c, const tokenizer_files *files,
                                       const vocab *model, added_tokens *set, arena *a,
                                       strbuf *named, fata_error *err);

#endif
