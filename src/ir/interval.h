/* Interval arithmetic for the integer operators. */
#ifndef FATA_IR_INTERVAL_H
#define FATA_IR_INTERVAL_H

#include "ir/block.h"

/* Bounds the result. Where it might overflow, that is every 64-bit value. */
interval interval_apply(op_kind op, interval a, interval b, interval c);

/* Whether an operator whose result has this range may overflow 64 bits. */
static inline bool interval_wraps(op_kind op, interval result) {
    return (op == OP_ADD || op == OP_SUB || op == OP_MUL || op == OP_NEG) &&
           result.low == INT64_MIN && result.high == INT64_MAX;
}

#endif
