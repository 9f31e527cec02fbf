#include "model/families.h"

const model_family model_families[] = {
    {"llama", llama_build, 2},
    {"qwen2", qwen2_build, NO_TOKEN},
    {"qwen3", qwen3_build, NO_TOKEN},
    {"gpt2", gpt2_build, 50256},
    {0},
};
