/* The tensor maps through which TMA fills a tile program's rings. */
#ifndef FATA_CUDA_CODEGEN_TILES_MAPS_H
#define FATA_CUDA_CODEGEN_TILES_MAPS_H

#include "tile/tile.h"

enum { MOST_MAP_AXES = 4 };

/* What cuTensorMapEncodeTiled needs for a stream, beside the parameter's address. */
typedef struct {
    int param;
    int element_bytes;
    bool swizzles;
    unsigned axes;
    uint64_t extents[MOST_MAP_AXES], strides_bytes[MOST_MAP_AXES - 1];
    unsigned box[MOST_MAP_AXES];
} tensor_map_shape;

/* Gives the shape of the program's tensor map of that number, if it has one. */
bool tile_map(const tile_program *p, int number, tensor_map_shape *out);

#endif
