/* What the libFuzzer targets share. An input is one or more parts, with a line of "====" between
 * them. A broken expectation aborts, so that libFuzzer keeps the input. */
#ifndef FATA_FUZZ_HARNESS_H
#define FATA_FUZZ_HARNESS_H

#include "fata.h"

typedef struct {
    const char *at;
    size_t length;
} part;

/* Each target defines this. */
void fuzz(part input);

/* Takes the first part off `rest`. Past the last one, parts are empty. */
part next_part(part *rest);

#define EXPECT(condition) ((condition) ? (void)0 : give_up(#condition))
__attribute__((noreturn)) void give_up(const char *why);

/* Whether `status`, ours or HTTP's, is 0. A refusal must have a message. With FATA_FUZZ_SEEDS set
 * there may be none, which shows that the seeds still get past every check. */
bool accepted(int64_t status, const char *message);

/* This process's own folder. */
const char *scratch_folder(void);
/* Writes a file there, or removes it if `content` is empty. The path lasts until the next call. */
const char *put_file(const char *name, part content);
/* Writes a sound safetensors file, so that mutations reach what reads its tensors. `list` has a
 * line "NAME DTYPE EXTENT..." for each, and their bytes repeat `pattern`. */
void put_tensors(const char *name, part list, part pattern);

#endif
