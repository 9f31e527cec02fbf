/* The order of a step's sums. A row's bits must not depend on its batch mates, so every bucket adds
 * in this order, whether a warp, a warpgroup or several SMs do it.
 *
 * Terms come in blocks of 128, and block b belongs to segment b % 8:
 *
 *     a product   A tensor core adds a chain of terms from zero, 16 at a time. A segment adds its
 *                 chains in turn, each times its scale. A group adds its segments in turn, and the
 *                 result adds the groups in turn.
 *     a tree      Each of a segment's 32 lanes adds its four terms of each block in turn. Lanes 16,
 *                 8, 4, 2 and 1 apart are then added in pairs, and the segments in turn.
 *
 * Attention takes a round of positions at a time. Those are 8 strips, and it adds the first
 * position of every strip, then the second, and so on. */
#ifndef FATA_IR_ORDER_H
#define FATA_IR_ORDER_H

#include "ir/forms.h"

enum { ORDER_STEP = 16, ORDER_BLOCK = 128, ORDER_SEGMENTS = 8, ORDER_LANE_TERMS = 4 };
enum { ORDER_STRIPS = 8, ORDER_ROUND = 64 };

/* Whether the load is of this 16-bit type, and what it is multiplied by may be rounded to that. */
bool suits_tensor_cores(const block_graph *b, expr_id load, dtype type);
/* That, and it has this format, and its rows can be copied in vectors or in qblocks. */
bool matrix_streams(const block_graph *b, const contraction_form *form, expr_id matrix, dtype type,
                    weight_format format);
/* Whether all the product's matrices do, and are alike. */
bool product_streams(const block_graph *b, const contraction_form *form);
/* `outputs` counts those of all products in the kernel's stage. Where they are few, there are more
 * groups, so that a wide step can give those to several SMs. */
sum_order order_of_product(const block_graph *b, const contraction_form *form, int64_t outputs,
                           int workers);

/* The length of a cache's rows, in whole steps of a tensor core. */
int64_t cache_row_pitch(const block_graph *b, const attention_cache *cache);
/* All 0 if tensor cores cannot take its caches as they lie. */
sum_order order_of_attention(const block_graph *b, const attention_form *form);

/* A short sum adds its terms in turn. SUM_OTHER is only ever computed by tiles, whose layout
 * follows from its extent. */
typedef enum { SUM_SERIAL, SUM_TREE, SUM_OTHER } sum_kind;
sum_kind order_of_sum(const block_graph *b, const expr *reducer);

#endif
