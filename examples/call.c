/* Optimizes a tensor program for the CPU, and calls it on tensors of zeros. */
#include <fata.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TENSORS = 64, ALIGNMENT = 16 };

/* Of a tensor that is not paged. */
static size_t bytes_of(const fata_tensor *t) {
    size_t bytes = strcmp(t->type, "f32") == 0 || strcmp(t->type, "i32") == 0 ? 4 : 2;
    for (int i = 0; i < t->rank; i++) {
        bytes *= (size_t)t->dims[i];
    }
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: call PROGRAM.fata\n", stderr);
        return 2;
    }
    fata_error err;
    fata_optimization found = {.size = sizeof found, .device = "cpu"};
    fata_program_options options = {.size = sizeof options, .device = "cpu"};
    fata_program *program = NULL;
    bool ok = fata_optimize(argv[1], &found, NULL, &err) == FATA_OK &&
              fata_program_open(argv[1], &options, &program, &err) == FATA_OK;

    void *addresses[MOST_TENSORS];
    size_t count = 0;
    for (; count < MOST_TENSORS && fata_program_tensor(program, count); count++) {
        const fata_tensor *t = fata_program_tensor(program, count);
        addresses[count] = t->page_length ? NULL : calloc(1, bytes_of(t));
    }
    ok = ok && fata_program_launch(program, addresses, count, NULL, &err) == FATA_OK &&
         fata_program_wait(program, NULL, &err) == FATA_OK;
    if (ok) {
        printf("called on %zu tensors; a call takes %.1f us\n", count, found.after_us);
    } else {
        fprintf(stderr, "%s\n", err.message);
    }
    while (count > 0) {
        free(addresses[--count]);
    }
    fata_program_close(program);
    return !ok;
}
