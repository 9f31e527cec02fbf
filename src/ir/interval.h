/* Interval arithmetic for the integer operators. */
#ifndef FATA_IR_INTERVAL_H
#define FATA_IR_INTERVAL_H

#include "ir/block.h"

/* Bounds the result. Where it might overflow, that is every 64-bit value. */
interval interval_apply(op_kind op, interval a, interval b, interval c);

#endif
