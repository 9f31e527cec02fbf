#include "search/budget.h"

#include "base/strbuf.h"
#include "base/util.h"

enum { NS_BETWEEN_LINES = 100000000 };

bool budget_continues(budget *b, const char *format, ...) {
    int64_t now_ns = clock_ns();
    if (b->on_line && !b->cancelled && now_ns - b->said_ns > NS_BETWEEN_LINES) {
        strbuf line = {0};
        va_list args;
        va_start(args, format);
        strbuf_vprintf(&line, format, args);
        va_end(args);
        b->cancelled = !b->on_line(b->user, line.text);
        b->said_ns = now_ns;
        strbuf_free(&line);
    }
    if (now_ns > b->deadline_ns) {
        b->stop = FATA_STOP_BUDGET;
    }
    return !b->cancelled && now_ns <= b->deadline_ns;
}
