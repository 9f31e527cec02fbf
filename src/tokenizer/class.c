/* The classes, and AutoTokenizer's choice among them. */
#include "tokenizer/class.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* JSON is written here with ` for ", to spare the backslashes. */
#define SPACE_MARK "`\\u2581`"
#define BYTE_LEVEL_DECODER "`decoder`: {`type`: `ByteLevel`}"
#define SENTENCEPIECE_MODEL "`model`: {`byte_fallback`: true, `fuse_unk`: true}"
#define SENTENCEPIECE_DECODERS                                                    \
    "{`type`: `Replace`, `pattern`: {`String`: " SPACE_MARK "}, `content`: ` `}," \
    "{`type`: `ByteFallback`}, {`type`: `Fuse`}"

const char qwen2_words[] = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}"
                           "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

const char tekken_words[] =
    "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]*[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]+"
    "|[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]+[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]*"
    "|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

static void write_json(strbuf *out, const char *text) {
    for (; *text; text++) {
        strbuf_append(out, *text == '`' ? "\"" : text, 1);
    }
}

static bool has_prefix_space(const json *config) {
    return json_flag(json_get(config, "add_prefix_space"), false);
}

static void write_gpt2(strbuf *out, const json *config) {
    write_json(out, "{`pre_tokenizer`: {`type`: `ByteLevel`, `add_prefix_space`: ");
    write_json(out, has_prefix_space(config) ? "true" : "false");
    write_json(out, "}," BYTE_LEVEL_DECODER "}");
}

void write_byte_level_components(strbuf *out, const char *const *regexes, bool nfc,
                                 bool prefix_space) {
    write_json(out, nfc ? "{`normalizer`: {`type`: `NFC`}," : "{");
    write_json(out, "`pre_tokenizer`: {`type`: `Sequence`, `pretokenizers`: [");
    for (; *regexes; regexes++) {
        write_json(out, "{`type`: `Split`, `behavior`: `Isolated`, `pattern`: {`Regex`: ");
        json_write_string(out, *regexes, strlen(*regexes));
        write_json(out, "}},");
    }
    write_json(out, "{`type`: `ByteLevel`, `use_regex`: false, `add_prefix_space`: ");
    write_json(out, prefix_space ? "true" : "false");
    write_json(out, "}]}," BYTE_LEVEL_DECODER "}");
}

static void write_qwen2(strbuf *out, const json *config) {
    write_byte_level_components(out, (const char *const[]){qwen2_words, NULL}, true,
                                has_prefix_space(config));
}

static void end_sentencepiece(strbuf *out, bool strips_space) {
    write_json(out, "}, `decoder`: {`type`: `Sequence`, `decoders`: [" SENTENCEPIECE_DECODERS);
    write_json(out, strips_space ? ", {`type`: `Strip`, `content`: ` `, `start`: 1}]}}" : "]}}");
}

static bool adds_space(const json *config) {
    return json_flag(json_get(config, "add_prefix_space"), true);
}

static void write_metaspace(strbuf *out, const char *scheme, bool strips_space) {
    write_json(out, "{" SENTENCEPIECE_MODEL ", `pre_tokenizer`: {`type`: `Metaspace`,"
                    "`replacement`: " SPACE_MARK ", `split`: false, `prepend_scheme`: ");
    write_json(out, scheme);
    end_sentencepiece(out, strips_space);
}

static void write_llama(strbuf *out, const json *config) {
    const char *scheme = json_flag(json_get(config, "legacy"), false) ? "`always`" : "`first`";
    write_metaspace(out, adds_space(config) ? scheme : "`never`", adds_space(config));
}

static void write_code_llama(strbuf *out, const json *config) {
    write_metaspace(out, adds_space(config) ? "`first`" : "`never`", true);
}

void write_sentencepiece_components(strbuf *out, bool prefix_space) {
    write_json(out,
               "{" SENTENCEPIECE_MODEL ", `normalizer`: {`type`: `Sequence`, `normalizers`: [");
    write_json(out, prefix_space ? "{`type`: `Prepend`, `prepend`: " SPACE_MARK "}," : "");
    write_json(out, "{`type`: `Replace`, `pattern`: {`String`: ` `}, `content`: " SPACE_MARK "}]");
    end_sentencepiece(out, prefix_space);
}

/* The class also splits at spaces, but its normalizer has left none. */
static void write_gemma(strbuf *out, const json *config) {
    (void)config;
    write_sentencepiece_components(out, false);
}

enum { CLASS_FILE, CLASS_GPT2, CLASS_QWEN2, CLASS_LLAMA, CLASS_CODE_LLAMA, CLASS_GEMMA };

#define END_OF_TEXT "<|endoftext|>"

static const tokenizer_class classes[] = {
    [CLASS_FILE] = {.name = "TokenizersBackend"},
    [CLASS_GPT2] =
        {
            .name = "GPT2Tokenizer",
            .write_components = write_gpt2,
            .default_tokens =
                {[ROLE_BOS] = END_OF_TEXT, [ROLE_EOS] = END_OF_TEXT, [ROLE_UNK] = END_OF_TEXT},
        },
    [CLASS_QWEN2] =
        {
            .name = "Qwen2Tokenizer",
            .write_components = write_qwen2,
            .default_tokens =
                {[ROLE_EOS] = END_OF_TEXT, [ROLE_UNK] = END_OF_TEXT, [ROLE_PAD] = END_OF_TEXT},
            .resets_special_flags = true,
        },
    [CLASS_LLAMA] =
        {
            .name = "LlamaTokenizer",
            .write_components = write_llama,
            .default_tokens = {[ROLE_BOS] = "<s>", [ROLE_EOS] = "</s>", [ROLE_UNK] = "<unk>"},
            .is_sentencepiece = true,
        },
    [CLASS_CODE_LLAMA] =
        {
            .name = "CodeLlamaTokenizer",
            .write_components = write_code_llama,
            .default_tokens = {[ROLE_BOS] = "<s>",
                               [ROLE_EOS] = "</s>",
                               [ROLE_UNK] = "<unk>",
                               [ROLE_PREFIX] = "\u2581<PRE>",
                               [ROLE_MIDDLE] = "\u2581<MID>",
                               [ROLE_SUFFIX] = "\u2581<SUF>",
                               [ROLE_EOT] = "\u2581<EOT>",
                               [ROLE_FILL] = "<FILL_ME>"},
            .is_sentencepiece = true,
            .adds_bos = true,
            .bpe_has_unk = true,
        },
    [CLASS_GEMMA] =
        {
            .name = "GemmaTokenizer",
            .write_components = write_gemma,
            .default_tokens = {[ROLE_BOS] = "<bos>",
                               [ROLE_EOS] = "<eos>",
                               [ROLE_UNK] = "<unk>",
                               [ROLE_PAD] = "<pad>",
                               [ROLE_MASK] = "<mask>"},
            .is_sentencepiece = true,
            .bpe_has_unk = true,
        },
};

typedef struct {
    const char *model_type;
    int class_index;
    bool overrules_files; /* The class that the files name is ignored. */
} family;

/* Other model types, llama among them, have no class of their own. */
static const family families[] = {
    {"gemma", CLASS_GEMMA, false},       {"gemma2", CLASS_GEMMA, false},
    {"gemma3", CLASS_GEMMA, false},      {"gemma3_text", CLASS_GEMMA, false},
    {"gpt2", CLASS_GPT2, false},         {"granite", CLASS_FILE, true},
    {"ministral", CLASS_FILE, true},     {"mistral", CLASS_FILE, true},
    {"mixtral", CLASS_FILE, true},       {"phi3", CLASS_FILE, true},
    {"phimoe", CLASS_FILE, true},        {"qwen2", CLASS_QWEN2, true},
    {"qwen2_moe", CLASS_QWEN2, false},   {"qwen3", CLASS_QWEN2, false},
    {"qwen3_moe", CLASS_QWEN2, false},   {"ministral3", CLASS_FILE, true},
    {"mistral3", CLASS_FILE, true},      {"deepseek_v3", CLASS_FILE, true},
    {"glm4_moe_lite", CLASS_FILE, true},
};

static family family_of(const json *model_config) {
    span model_type = span_from_json(json_get(model_config, "model_type"));
    for (int i = 0; i < COUNT_OF(families); i++) {
        if (span_is(model_type, families[i].model_type)) {
            return families[i];
        }
    }
    return (family){.class_index = CLASS_FILE};
}

static const tokenizer_class *class_named(span name) {
    size_t suffix = strlen("Fast");
    if (name.length > suffix &&
        span_is(span_slice(name, name.length - suffix, name.length), "Fast")) {
        name.length -= suffix;
    }
    for (int i = 0; i < COUNT_OF(classes); i++) {
        if (span_is(name, classes[i].name)) {
            return &classes[i];
        }
    }
    return span_is(name, "PreTrainedTokenizer") ? &classes[CLASS_FILE] : NULL;
}

/* `component` is one operation, or a Sequence that lists its operations under `key`. */
static bool is_byte_level(const json *component, const char *key) {
    bool found = span_is(span_from_json(json_get(component, "type")), "ByteLevel");
    for (size_t i = 0; i < json_count(json_get(component, key)); i++) {
        found = found || is_byte_level(json_at(json_get(component, key), i), key);
    }
    return found;
}

fata_status tokenizer_class_choose(const tokenizer_files *files, const tokenizer_class **out,
                                   fata_error *err) {
    const json *root = files->main.root;
    family f = family_of(files->model.root);
    const tokenizer_file *naming =
        json_get(files->config.root, "tokenizer_class") ? &files->config : &files->model;
    span name = span_from_json(json_get(naming->root, "tokenizer_class"));
    const json *code = json_get(files->config.root, "auto_map");
    bool has_code = json_kind_of(code) == JSON_ARRAY || json_get(code, "AutoTokenizer");
    bool lacks_components = !root && f.class_index == CLASS_FILE;
    bool takes_name = !f.overrules_files || lacks_components || (has_code && class_named(name));
    *out = name.length > 0 && takes_name ? class_named(name) : &classes[f.class_index];
    if (!*out) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "%s: tokenizer_class \"%s\" is not supported (supported: GPT2Tokenizer, "
                    "Qwen2Tokenizer, LlamaTokenizer, CodeLlamaTokenizer, GemmaTokenizer, "
                    "PreTrainedTokenizerFast)",
                    naming->path, name.at);
    }
    if (!root && (!(*out)->write_components || (*out)->is_sentencepiece)) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "%s: with no tokenizer.json, tokenizer_class must be GPT2Tokenizer or "
                    "Qwen2Tokenizer",
                    files->config.path);
    }
    /* DeepSeek's Llama models name LlamaTokenizer for a byte-level vocabulary, which would lose
     * every space. */
    if ((*out)->is_sentencepiece &&
        (is_byte_level(json_get(root, "decoder"), "decoders") ||
         is_byte_level(json_get(root, "pre_tokenizer"), "pretokenizers"))) {
        *out = &classes[CLASS_FILE];
    }
    return FATA_OK;
}

const char *tokenizer_class_fixed_regex(const tokenizer_files *files, int vocab_size) {
    enum { TEKKEN_LEAST_TOKENS = 100001, FIXED_VERSION = 5 };
    static const char *const model_types[] = {"mistral", "mistral3", "ministral", "pixtral",
                                              "voxtral"};
    const json *model = files->model.root;
    span model_type = span_from_json(json_get(model, "model_type"));
    const char *version = json_string(json_get(model, "transformers_version"), NULL);
    bool is_mistral = model && !model_type.at;
    for (int i = 0; i < COUNT_OF(model_types); i++) {
        is_mistral = is_mistral || span_is(model_type, model_types[i]);
    }
    bool is_affected = is_mistral && vocab_size >= TEKKEN_LEAST_TOKENS &&
                       (!version || strtol(version, NULL, 10) < FIXED_VERSION);
    bool is_asked = json_flag(json_get(files->config.root, "fix_mistral_regex"), false);
    return is_affected && is_asked ? tekken_words : NULL;
}
