/* adapter_config.json, a list of tensors and their bytes, on a small model. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "harness.h"
#include "model/model.h"

static const char base[] = "{\"model_type\": \"llama\", \"hidden_size\": 8, \"vocab_size\": 9, "
                           "\"num_attention_heads\": 2, \"num_hidden_layers\": 1, "
                           "\"intermediate_size\": 12}";

void fuzz(part input) {
    put_file("config.json", (part){base, strlen(base)});
    put_file("adapter_config.json", next_part(&input));
    part list = next_part(&input);
    put_tensors("adapter_model.safetensors", list, input);
    char name[PATH_MAX];
    snprintf(name, sizeof name, "random:%s", scratch_folder());
    model_source m;
    fata_error err;
    accepted(model_open(name, &(model_request){.lora = scratch_folder()}, &m, &err), err.message);
    model_close(&m);
}
