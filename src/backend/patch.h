/* Many small writes to a device's memory, which travel as the argument of one launch. The host and
 * the device compile this same text. */
#ifndef FATA_BACKEND_PATCH_H
#define FATA_BACKEND_PATCH_H

enum { PATCH_LIST_LENGTH = 160 };

/* Word i of `count` gets values[i % 2]. */
typedef struct {
    unsigned *to;
    int count;
    unsigned values[2];
} patch;

/* No two may overlap. */
typedef struct {
    int count;
    patch at[PATCH_LIST_LENGTH];
} patch_list;

#endif
