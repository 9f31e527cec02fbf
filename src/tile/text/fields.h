/* The words of a tile program's text. The printer and the parser both read these tables, so a new
 * member of tile_program or tile_op needs one row here and nothing else. */
#ifndef FATA_TILE_TEXT_FIELDS_H
#define FATA_TILE_TEXT_FIELDS_H

#include "tile/tile.h"

enum { TILE_TEXT_VERSION = 1, AXIS_KINDS = AXIS_GRID + 1 };

typedef enum {
    FIELD_FLAG,    /* bool: its name alone. */
    FIELD_COUNT,   /* int */
    FIELD_CHOICE,  /* An enum. */
    FIELD_INDEX,   /* int, as i2. It is left out for NO_INDEX. */
    FIELD_THREADS, /* unsigned: bits of the thread's number, as a layout. */
    FIELD_REAL,    /* double */
    FIELD_TIME,    /* double, rounded. */
    FIELD_ATOM,    /* const tile_atom *, by its name in quotes. */
    FIELD_NODE,    /* expr_id */
    FIELD_NODES,   /* LIST(expr_id) */
    FIELD_TILE,    /* tile_id */
    FIELD_TILES,   /* tile_list */
} field_type;

/* `name=value`. A value of 0, or `usual`, is left out unless the field is `required`. */
typedef struct {
    const char *name;
    unsigned lines; /* A bit for each tile_kind, or each heading, that has it. */
    field_type type;
    size_t offset;
    bool required;
    int usual;                    /* Of a count or a real. */
    const char *(*word)(int own); /* Of a choice. NULL past the last. */
    size_t twin;                  /* Unless 0, the offset of an index that equals this one. */
} tile_field;

typedef LIST(expr_id) field_nodes;

/* The lines between a block graph and its axes. */
typedef enum { HEADING_MACHINE, HEADING_RESOURCES, HEADING_SCHEDULE, HEADINGS } tile_heading;

extern const char *const tile_heading_names[HEADINGS];
extern const char *const axis_kind_names[AXIS_KINDS];
/* Of a tile_program's headings, and of a tile_op. Each ends with a row that has no name. */
extern const tile_field heading_fields[], op_fields[];

#endif
