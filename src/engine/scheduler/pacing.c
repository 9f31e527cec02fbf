#include "engine/scheduler/pacing.h"

#include <math.h>

#include "base/util.h"

/* The longest wait between two tokens of a request is 35 ms. This leaves some for the host. */
static const double MOST_STALL_NS = 32e6;
enum {
    /* A smaller step would spend most of its time on reading the weights. */
    LEAST_ROWS = 128,
    /* Each prefill step costs all decoding requests a read of the weights. So if they are many, a
     * few prompts wait for others to join them. */
    MANY_DECODING = 32,
    ENOUGH_ROWS = 512,
    MOST_HELD_ROUNDS = 4,
};

/* Attention's products are those with a cache for an operand. A window soon stops its growth. */
pacing pacing_new(const graph *step) {
    double fixed = 1;
    double a_position = 0;
    for (const node *n = step->nodes.at + 1; n < step->nodes.at + step->nodes.count; n++) {
        if (n->op != OP_MATMUL) {
            continue;
        }
        const shape *left = &graph_node(step, n->args[0])->shape;
        const node *right = graph_node(step, n->args[1]);
        while (right->op != OP_INPUT && right->args[0]) {
            right = graph_node(step, right->args[0]);
        }
        double terms = (double)shape_elements(&n->shape) * (double)left->dims[left->rank - 1];
        if (right->page_table) {
            terms /= (double)right->shape.dims[1];
            fixed += terms * (double)right->window;
            a_position += right->window ? 0 : terms;
        } else {
            fixed += terms;
        }
    }
    return (pacing){.work_a_position = a_position / fixed};
}

bool pacing_prefills_now(pacing *p, int decoding, int64_t prompt_rows) {
    bool holds_back = decoding >= MANY_DECODING && prompt_rows < ENOUGH_ROWS &&
                      p->decode_rounds < MOST_HELD_ROUNDS;
    bool prefills = prompt_rows > 0 && (decoding == 0 || (!p->has_just_prefilled && !holds_back));
    p->decode_rounds = prompt_rows > 0 && !prefills ? p->decode_rounds + 1 : 0;
    p->has_just_prefilled = prefills;
    return prefills;
}

/* Where a decode step alone nears the limit, prompts get as much time as it takes. */
double pacing_most_work(const pacing *p) {
    double ns = fmax(MOST_STALL_NS - (double)p->decode_ns, (double)p->decode_ns);
    return p->ns_a_work > 0 ? ns / p->ns_a_work : 0;
}

/* A small step overstates the time of a row, so it counts only if it shows a better one. */
void pacing_note_prefill(pacing *p, double work, int64_t ns) {
    if (ns > 0 && (2 * work >= pacing_most_work(p) || (double)ns < work * p->ns_a_work)) {
        p->ns_a_work = (double)ns / work;
    }
}

double pacing_work(const pacing *p, int first, int rows) {
    return rows * (1 + p->work_a_position * (first + rows / 2.0));
}

/* Solves pacing_work for the rows, and rounds down to whole tiles of a product. */
int pacing_rows_within(const pacing *p, int first, double work, bool is_first) {
    enum { TILE_ROWS = 64 };
    if (isinf(work)) {
        return INT32_MAX;
    }
    double a_row = 1 + p->work_a_position * first;
    double left = fmax(work, 0);
    double rows = 2 * left / (a_row + sqrt(a_row * a_row + 2 * p->work_a_position * left));
    return MAX((int)fmin(rows / TILE_ROWS, 1 << 20) * TILE_ROWS, is_first ? LEAST_ROWS : 0);
}
