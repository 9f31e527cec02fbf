#include "backend/cuda/codegen/source.h"

#include <assert.h>
#include <ctype.h>

#include "backend/cuda/codegen/device_files.h"
#include "base/util.h"

void emit_device_file(strbuf *out, const char *name) {
    const device_file *file = device_files;
    while (file->name && strcmp(file->name, name) != 0) {
        file++;
    }
    assert(file->name);
    strbuf_printf(out, "\n// ---- %s\n%s", name, file->text);
}

void note_operators(const block_graph *b, bool *used) {
    for (expr_id id = 1; id < b->exprs.count; id++) {
        used[block_expr(b, id)->op] = true;
    }
}

void emit_operators(emitter *e, const bool *used) {
    emit(e, "\n// ---- Generated");
    for (int op = 0; op < OP_COUNT; op++) {
        const op_info *info = &op_table[op];
        if ((used[op] || op == OP_CLAMP) && info->formula) {
            emit(e, "template <class T> FN T op_%s(T a%s%s) { return %s; }", info->name,
                 info->arity > 1 ? ", T b" : "", info->arity > 2 ? ", T c" : "", info->formula);
        }
    }
}

/* Names come from users, so only harmless characters reach the comment. */
void emit_heading(emitter *e, int code, const char *kernel) {
    char *name = TEXT(e, "%s", kernel);
    for (char *c = name; *c; c++) {
        *c = (char)(isascii(*c) && (isalnum(*c) || strchr("._-", *c)) ? *c : ' ');
    }
    emit(e, "\n// Block graph b%d, first used by %s. Its node v7 is v7 here.", code, name);
}

void cuda_emit_tools(strbuf *source) {
    static const char *const files[] = {"random.h",    "qblock.h",  "encode.h",  "base.cuh",
                                        "formats.cuh", "tools.cuh", "encode.cuh"};
    for (int i = 0; i < COUNT_OF(files); i++) {
        emit_device_file(source, files[i]);
    }
}
