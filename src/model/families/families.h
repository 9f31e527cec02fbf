/* The model families. Each is a file in this folder, with a function that builds a manifest
 * from a config, and a line in families.c. See docs/adding-a-model.md. */
#ifndef FATA_MODEL_FAMILIES_FAMILIES_H
#define FATA_MODEL_FAMILIES_FAMILIES_H

#include "model/decoder.h"

typedef struct {
    const char *model_type; /* As in config.json. */
    void (*build)(builder *b);
    int32_t end_id; /* The default of eos_token_id, or NO_TOKEN. */
} model_family;

/* Ends with a zeroed entry. It is alone in its file, so a program can link its own instead. */
extern const model_family model_families[];

void llama_build(builder *b);
void qwen2_build(builder *b);
void qwen3_build(builder *b);
void qwen3_moe_build(builder *b);
void mistral_build(builder *b);
void mixtral_build(builder *b);
void gemma3_text_build(builder *b);
void gemma3_build(builder *b);
void phi3_build(builder *b);
void gpt2_build(builder *b);
void ministral3_build(builder *b);
void mistral3_build(builder *b);
void gpt_oss_build(builder *b);
void gemma4_text_build(builder *b);
void gemma4_build(builder *b);
void deepseek_v3_build(builder *b);
void lfm2_build(builder *b);

/* For families that derive from these. */
decoder llama_read(config *c);
decoder qwen_read(config *c, int64_t default_head_dim);
decoder gemma_read(config *c, int64_t default_vocabulary, int64_t default_layers);
/* A `default_window` of 0 means none. */
decoder mistral_read(config *c, int64_t default_window, double default_epsilon,
                     double default_theta);

#endif
