/* checkpoint_tool FOLDER [NAME SHAPE]...
 *
 * Opens a checkpoint, and prints the type and the bytes, in hex, of each tensor. SHAPE is like 2,3.
 * The exit code is the fata_status. */
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/checkpoint.h"

enum { RANK_LIMIT = 8 };

static fata_status print_tensor(const checkpoint *c, const char *name, char *extents,
                                fata_error *err) {
    int64_t shape[RANK_LIMIT];
    int rank = 0;
    for (; *extents && rank < RANK_LIMIT; extents += *extents == ',') {
        shape[rank++] = strtoll(extents, &extents, 10);
    }
    printf("%s ", checkpoint_has(c, name) ? "present" : "absent");
    stored_tensor tensor;
    TRY(checkpoint_get(c, name, rank, shape, &tensor, err));
    TRY(checkpoint_keep(c, name, err));
    int64_t size = dtype_table[tensor.type].bytes;
    for (int i = 0; i < rank; i++) {
        size *= shape[i];
    }
    printf("%s ", dtype_table[tensor.type].name);
    for (int64_t i = 0; i < size; i++) {
        printf("%02x", ((const unsigned char *)tensor.bytes)[i]);
    }
    printf("\n");
    return FATA_OK;
}

int main(int argc, char **argv) {
    if (argc < 2 || argc % 2) {
        fputs("usage: checkpoint_tool FOLDER [NAME SHAPE]...\n", stderr);
        return 64;
    }
    fata_error err;
    checkpoint *c = NULL;
    fata_status status = checkpoint_open(argv[1], &c, &err);
    for (int i = 2; i < argc && status == FATA_OK; i += 2) {
        status = print_tensor(c, argv[i], argv[i + 1], &err);
    }
    if (status != FATA_OK) {
        fprintf(stderr, "%s\n", err.message);
    }
    checkpoint_close(c);
    return (int)status;
}
