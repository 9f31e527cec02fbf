/* Shares the device between prefill steps and decode steps. While some requests decode, the two
 * kinds alternate, and a prefill step is as large as those requests can wait for. Where a prompt is
 * cut changes no bit, so this may follow measured times.
 *
 * Work is counted in rows at position 0. A later row counts for more, by its attention. */
#ifndef FATA_ENGINE_SCHEDULER_PACING_H
#define FATA_ENGINE_SCHEDULER_PACING_H

#include "ir/graph.h"

typedef struct {
    double work_a_position; /* What a row's work grows by with each position before it. */
    double ns_a_work;       /* Of prefill, or 0 until it is measured. */
    int64_t decode_ns;      /* Of the latest decode step. */
    int decode_rounds;      /* Since the last prefill step, while a prompt has waited. */
    bool has_just_prefilled;
} pacing;

/* `step` is the graph of one row. */
pacing pacing_new(const graph *step);

/* Whether this round takes a prefill step. `decoding` requests are past their prefill, and the
 * others have `prompt_rows` left. */
bool pacing_prefills_now(pacing *p, int decoding, int64_t prompt_rows);
/* The work that a prefill step may have while requests decode. */
double pacing_most_work(const pacing *p);
void pacing_note_prefill(pacing *p, double work, int64_t ns);

/* The work of `rows` rows from the position `first` on. */
double pacing_work(const pacing *p, int first, int rows);
/* How many rows from `first` on fit into `work`. A step's first prompt always gets some. */
int pacing_rows_within(const pacing *p, int first, double work, bool is_first);

#endif
