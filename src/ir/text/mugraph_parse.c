#include "ir/text/mugraph_parse.h"

#include <limits.h>

#include "base/util.h"
#include "ir/text/block_parse.h"

static fata_status read_header(block_reader *r, mugraph *m) {
    parser *p = &r->parser;
    launch_shape *l = &m->launch;
    TRY(parser_take(p, "mugraph"));
    TRY(parser_take(p, arena_printf(&p->scratch, "%d", MUGRAPH_TEXT_VERSION)));
    TRY(parser_setting(p, "ranks", FATA_MAX_RANKS, &m->ranks));
    TRY(parser_take_if(p, "called", &l->called));
    TRY(parser_take_if(p, "separate", &l->separate));
    TRY(parser_setting(p, "prefill_rows", INT_MAX, &l->prefill_rows));
    TRY(parser_setting(p, "wide_rows", INT_MAX, &l->wide_rows));
    TRY(parser_take_if(p, "one_order", &l->one_order));
    TRY(parser_setting(p, "cluster", INT_MAX, &l->cluster));
    TRY(parser_setting(p, "ring_slots", INT_MAX, &l->ring_slots));
    TRY(parser_setting(p, "in_flight", INT_MAX, &l->in_flight));
    TRY(parser_setting(p, "loaders", INT_MAX, &l->loaders));
    return parser_end_line(p);
}

static fata_status read_block(block_reader *r, mugraph *m) {
    TRY(parser_declared(&r->parser, 'b', m->codes.count));
    TRY(parser_end_line(&r->parser));
    TRY(parse_block(r));
    LIST_PUSH(r->arena, m->codes, r->block);
    return FATA_OK;
}

static fata_status read_tensor(block_reader *r, mugraph *m) {
    parser *p = &r->parser;
    mu_tensor t = {.writer = NO_KERNEL};
    int graph_id = 0;
    TRY(parser_declared(p, 't', m->tensors.count));
    TRY(parser_quoted(p, r->arena, &t.name));
    TRY(parse_layout(p, &t.layout));
    TRY(parser_setting(p, "node", INT_MAX, &graph_id));
    TRY(parser_setting(p, "rank", mugraph_ranks(m) - 1, &t.owner));
    t.node = graph_id;
    LIST_PUSH(r->arena, m->tensors, t);
    return parser_end_line(p);
}

static fata_status read_kernel(block_reader *r, mugraph *m) {
    parser *p = &r->parser;
    mu_kernel k = {0};
    int64_t stage;
    TRY(parser_integer(p, 0, m->stage_count, &stage));
    TRY(parser_take(p, "kernel"));
    TRY(parser_quoted(p, r->arena, &k.name));
    TRY(parser_reference(p, 'b', m->codes.count, &k.code));
    const block_graph *b = m->codes.at[k.code];
    k.args = ARENA_NEW(r->arena, int, b->params.count);
    for (int i = 0; i < b->params.count; i++) {
        TRY(parser_take(p, i ? "," : "("));
        TRY(parser_reference(p, 't', m->tensors.count, &k.args[i]));
        if (block_stores_to(b, i)) {
            m->tensors.at[k.args[i]].writer = m->kernels.count;
        }
    }
    TRY(parser_take(p, ")"));
    TRY(parser_take_if(p, "aside", &k.aside));
    TRY(parser_setting(p, "rank", mugraph_ranks(m) - 1, &k.owner));
    k.stage = (int)stage;
    m->stage_count = MAX(m->stage_count, k.stage + 1);
    LIST_PUSH(r->arena, m->kernels, k);
    return parser_end_line(p);
}

static fata_status read_lines(block_reader *r, mugraph *m) {
    static const char *const words[] = {"block", "tensor", "stage"};
    static fata_status (*const readers[])(block_reader *, mugraph *) = {read_block, read_tensor,
                                                                        read_kernel};
    parser *p = &r->parser;
    TRY(parser_advance(p));
    TRY(parser_skip_blank_lines(p));
    TRY(read_header(r, m));
    TRY(parser_skip_blank_lines(p));
    while (p->next.kind != LEXEME_END) {
        int kind;
        TRY(parser_choice(p, words, COUNT_OF(words), "'block', 'tensor' or 'stage'", &kind));
        TRY(readers[kind](r, m));
        TRY(parser_skip_blank_lines(p));
    }
    return FATA_OK;
}

fata_status mugraph_parse(const char *text, size_t length, arena *a, mugraph *out,
                          fata_error *err) {
    *out = (mugraph){0};
    block_reader r = {{.lexer = lexer_start(text, length), .err = err}, .arena = a};
    fata_status status = read_lines(&r, out);
    arena_free(&r.parser.scratch);
    return status == FATA_OK ? mugraph_check(out, err) : status;
}
