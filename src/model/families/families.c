#include "model/families/families.h"

// clang-format off
const model_family model_families[] = {
    {"llama", llama_build, 2},
    {"qwen2", qwen2_build, NO_TOKEN},
    {"qwen3", qwen3_build, NO_TOKEN},
    {"qwen3_moe", qwen3_moe_build, NO_TOKEN},
    {"mistral", mistral_build, 2},
    {"ministral", mistral_build, 2},
    {"mixtral", mixtral_build, 2},
    {"gemma3_text", gemma3_text_build, 1},
    {"gemma3", gemma3_build, 1},
    {"phi3", phi3_build, 32000},
    {"gpt2", gpt2_build, 50256},
    {0},
};
// clang-format on
