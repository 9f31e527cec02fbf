/* A config, a list of tensors and their bytes. */
#include "harness.h"
#include "weights.h"

void fuzz(part input) {
    put_file("config.json", next_part(&input));
    part list = next_part(&input);
    put_tensors("model.safetensors", list, input);
    read_weights(scratch_folder());
}
