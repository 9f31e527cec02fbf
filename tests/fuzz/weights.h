/* What the targets for checkpoints share. */
#ifndef FATA_FUZZ_WEIGHTS_H
#define FATA_FUZZ_WEIGHTS_H

/* Opens a model with its weights, and turns each quantised matrix into qblocks. */
void read_weights(const char *name);

#endif
