/* The words of a table that deals ragged work; see dealing.h. The host and the device compile this
 * same text. */
#ifndef FATA_TILE_TABLE_H
#define FATA_TILE_TABLE_H

enum {
    /* The head. */
    TABLE_ENTRIES = 0,
    TABLE_PAIRS = 1, /* Of experts: the length of the list that follows the entries. */
    TABLE_HEAD_WORDS = 4,

    /* An entry: a run of rows, or of places in that list. */
    ENTRY_FIRST = 0,
    ENTRY_COUNT = 1,
    ENTRY_CHOICE = 2, /* Attention's split, or the expert. */
    ENTRY_FRESH = 3,  /* Whether attention's split may hold a position that this step appends. */
    ENTRY_WORDS = 4,
};

#endif
