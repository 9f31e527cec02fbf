/* import_tool FORMAT ROWS COLUMNS [FACTOR]
 *
 * Imports a matrix from standard input, with its rows reversed. That has GGUF blocks or, with a
 * factor, FP4 codes and then their scales. It writes the bytes of a qblock and the weights, padded
 * to whole qblocks, all as floats. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/util.h"
#include "quant/formats.h"
#include "quant/import.h"

int main(int argc, char **argv) {
    if (argc < 4) {
        fputs("usage: import_tool FORMAT ROWS COLUMNS [FACTOR]\n", stderr);
        return 64;
    }
    format_kind kind = FORMAT_COUNT - 1;
    while (kind && strcmp(format_table[kind].name, argv[1]) != 0) {
        kind--;
    }
    const weight_format f = format_of(kind);
    file_matrix m = {kind, strtoll(argv[2], NULL, 10), strtoll(argv[3], NULL, 10), .factor = 1};
    m.pitch_bytes = m.columns / import_block(kind).columns * import_block(kind).bytes;
    if (argc > 4) {
        m.factor = strtof(argv[4], NULL);
        m.pitch_bytes = m.columns / 2;
        m.scales_pitch_bytes = m.columns * f.groups / QBLOCK_COLUMNS;
    }
    const size_t size = (size_t)(m.rows * (m.pitch_bytes + m.scales_pitch_bytes));
    const int64_t tiles = ceil_div(m.rows, QBLOCK_ROWS);
    const int64_t pitch = round_up(m.columns, QBLOCK_COLUMNS);
    unsigned char *file = xcalloc(size, 1);
    int32_t *order = xcalloc((size_t)m.rows, sizeof *order);
    char *qblocks = xcalloc((size_t)(tiles * pitch / QBLOCK_COLUMNS), (size_t)qblock_bytes(f));
    const bool whole = fread(file, 1, size, stdin) == size;
    for (int32_t row = 0; row < m.rows; row++) {
        order[row] = (int32_t)m.rows - 1 - row;
    }
    m.blocks = file;
    m.scales = argc > 4 ? file + m.rows * m.pitch_bytes : NULL;
    m.row_order = order;
    import_tiles(&m, 0, 1, qblocks);
    import_tiles(&m, 1, tiles - 1, qblocks + pitch / QBLOCK_COLUMNS * qblock_bytes(f));
    for (int64_t at = -1; at < tiles * QBLOCK_ROWS * pitch; at++) {
        const float value = at < 0 ? (float)qblock_bytes(f) : qblocks_value(f, qblocks, pitch, at);
        fwrite(&value, sizeof value, 1, stdout);
    }
    free(file);
    free(order);
    free(qblocks);
    return !whole;
}
