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
    {"ministral3", ministral3_build, 2},
    {"mistral3", mistral3_build, 2},
    {"gpt_oss", gpt_oss_build, NO_TOKEN},
    {"gemma4_text", gemma4_text_build, 1},
    {"gemma4", gemma4_build, 1},
    {"gemma4_unified_text", gemma4_text_build, 1},
    {"gemma4_unified", gemma4_build, 1},
    {"deepseek_v3", deepseek_v3_build, 1},
    {"glm4_moe_lite", deepseek_v3_build, 1},
    {"lfm2", lfm2_build, 2},
    {0},
};
// clang-format on
