/* An asm statement becomes a block: a variable for each operand, a call for each instruction, and
 * the assignments to its outputs. The table of instructions is in the source itself, as the marks
 * that device/ptx.hpp leaves. A kernel gets a descriptor, at the end. */
#include "rewrite.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/util.h"

typedef LIST(char *) texts;

typedef struct {
    const char *function, *pattern;
} instruction;

typedef struct {
    arena arena;
    LIST(instruction) table;
    strbuf *out;
    strbuf descriptors;
    const char *bounds; /* The __launch_bounds__ of the coming kernel. */
    bool in_kernel_head;
    int statements; /* So far. It keeps their labels apart. */
} rewriter;

/* ---- Text */

static bool in_name(char c) {
    return isalnum((unsigned char)c) || c == '_';
}

/* Also skips the preprocessor's line marks. */
static const char *skip_space(const char *at) {
    while (isspace((unsigned char)*at)) {
        at += at[0] == '\n' && at[1] == '#' ? 1 + strcspn(at + 1, "\n") : 1;
    }
    return at;
}

/* The end of a name, a number, a literal or one other character. */
static const char *token_end(const char *at) {
    const char *end = at + 1;
    if (*at == '"' || *at == '\'') {
        while (*end && *end != *at) {
            end += end[0] == '\\' && end[1] ? 2 : 1;
        }
        return end + (*end != 0);
    }
    while (in_name(*at) && (in_name(*end) || (isdigit((unsigned char)*at) && *end == '\''))) {
        end++;
    }
    return end;
}

static bool token_is(const char *at, const char *word) {
    return strncmp(at, word, strlen(word)) == 0 && !in_name(at[strlen(word)]);
}

/* The first of `stops` outside brackets and literals, or the end. */
static const char *find_outside(const char *at, const char *stops) {
    for (int depth = 0; *at && (depth > 0 || !strchr(stops, *at)); at = token_end(at)) {
        depth += (strchr("([{", *at) != NULL) - (strchr(")]}", *at) != NULL);
    }
    return at;
}

/* On one line, and trimmed. */
static char *text_between(rewriter *r, const char *at, const char *end) {
    char *text = arena_alloc(&r->arena, (size_t)(end - at) + 1, 1);
    char *to = text;
    for (at = skip_space(at); at < end;) {
        const char *next = skip_space(at);
        if (next == at) {
            *to++ = *at++;
        } else {
            *to = next < end ? ' ' : '\0';
            to++;
            at = next;
        }
    }
    return text;
}

/* A blank text has no parts. */
static texts split(rewriter *r, const char *at, const char *separator) {
    texts parts = {0};
    for (bool more = *skip_space(at); more; at++) {
        const char *end = find_outside(at, separator);
        LIST_PUSH(&r->arena, parts, text_between(r, at, end));
        more = *end;
        at = end;
    }
    return parts;
}

static char *inside_brackets(rewriter *r, const char *open) {
    return text_between(r, open + 1, find_outside(open + 1, ")]}"));
}

/* Joins neighbouring string literals. Escapes are taken for white space. */
static char *unquote(rewriter *r, const char *at) {
    char *text = arena_alloc(&r->arena, strlen(at) + 1, 1);
    char *to = text;
    for (; *at == '"'; at = skip_space(token_end(at))) {
        for (const char *c = at + 1; *c && *c != '"'; c++) {
            bool escape = *c == '\\';
            *to++ = (char)(escape ? ' ' : *c);
            c += escape;
        }
    }
    return text;
}

/* ---- Instructions */

static bool is_among(const char *word, const char *choices) {
    for (const char *at = choices + strspn(choices, "[<"); *at;) {
        size_t length = strcspn(at, "|>]");
        if (length == strlen(word) && strncmp(at, word, length) == 0) {
            return true;
        }
        at += length + strspn(at + length, "|>]");
    }
    return false;
}

/* The function to call, with its template arguments, or NULL. device/ptx.hpp has the grammar. */
static const char *match(rewriter *r, const instruction *row, texts words) {
    texts parts = split(r, row->pattern, " ");
    const char *arguments = "";
    int next = 0;
    for (int i = 0; i < parts.count; i++) {
        bool found = next < words.count && is_among(words.at[next], parts.at[i]);
        if (!found && parts.at[i][0] != '[') {
            return NULL;
        }
        if (strchr(parts.at[i], '<')) {
            char *name = arena_printf(&r->arena, "%s", found ? words.at[next] : "none");
            for (char *colon = strchr(name, ':'); colon; colon = strchr(colon, ':')) {
                *colon = '_';
            }
            arguments =
                arena_printf(&r->arena, "%s%semu::word::%s%s_", arguments, *arguments ? ", " : "",
                             isdigit((unsigned char)*name) ? "_" : "", name);
        }
        next += found;
    }
    if (next < words.count) {
        return NULL;
    }
    return *arguments ? arena_printf(&r->arena, "%s<%s>", row->function, arguments) : row->function;
}

/* A register, a number, or a sum of them. */
static const char *scalar(rewriter *r, const char *operand) {
    if (strcmp(operand, "_") == 0) {
        return "emu::sink";
    }
    if (strncmp(operand, "0f", 2) == 0 || strncmp(operand, "0F", 2) == 0) {
        return arena_printf(&r->arena, "__uint_as_float(0x%s)", operand + 2);
    }
    const char *sign = strchr(operand, '%');
    if (!sign) {
        return operand;
    }
    if (isdigit((unsigned char)sign[1])) {
        return arena_printf(&r->arena, "%.*semu_%s", (int)(sign - operand), operand,
                            scalar(r, sign + 1));
    }
    char *name = arena_printf(&r->arena, "emu::special::%s()", sign + strspn(sign, "%"));
    char *dot = strchr(name, '.');
    if (dot) {
        *dot = '_';
    }
    return name;
}

/* Brackets are dropped, so that a tensor map and its coordinates are two operands. */
static texts split_operands(rewriter *r, char *text) {
    for (char *at = strpbrk(text, "[]"); at; at = strpbrk(at, "[]")) {
        *at = ' ';
    }
    return split(r, text, ",|");
}

/* An operand in braces is an array, and is a result if it comes first. */
static void emit_call(rewriter *r, const char *function, texts operands) {
    strbuf arguments = {0};
    strbuf results = {0};
    for (int i = 0; i < operands.count; i++) {
        const char *operand = operands.at[i];
        strbuf_puts(&arguments, i ? ", " : "");
        if (*operand != '{') {
            strbuf_puts(&arguments, scalar(r, operand));
            continue;
        }
        texts elements = split(r, inside_brackets(r, operand), ",");
        strbuf_printf(&arguments, "emu_v%d", i);
        strbuf_printf(r->out, "decltype(emu::value(%s)) emu_v%d[] = {",
                      elements.count ? scalar(r, elements.at[0]) : "", i);
        for (int e = 0; e < elements.count; e++) {
            const char *element = scalar(r, elements.at[e]);
            strbuf_printf(r->out, "%s, ", element);
            if (i == 0) {
                strbuf_printf(&results, "%s = emu_v0[%d]; ", element, e);
            }
        }
        strbuf_puts(r->out, "}; ");
    }
    strbuf_printf(r->out, "emu::%s(%s); %s", function, arguments.text ? arguments.text : "",
                  results.text ? results.text : "");
    strbuf_free(&arguments);
    strbuf_free(&results);
}

static void emit_instructions(rewriter *r, const char *at);

static void emit_instruction(rewriter *r, const char *text) {
    const char *rest = skip_space(text + strcspn(text, " "));
    if (*text == '@') {
        strbuf_printf(r->out, "if (%s) ", scalar(r, text_between(r, text + 1, rest)));
        emit_instruction(r, rest);
        return;
    }
    const char *after_name = token_end(text);
    if (*after_name == ':') {
        strbuf_printf(r->out, "%s_%d:; ", text_between(r, text, after_name), r->statements);
        emit_instructions(r, after_name + 1);
        return;
    }
    if (token_is(text, "bra")) {
        strbuf_printf(r->out, "goto %s_%d; ", rest, r->statements);
        return;
    }
    if (token_is(text, ".reg")) {
        const char *type = rest + (*rest == '.');
        strbuf_printf(r->out, "emu::word::%.*s_::type %s; ", (int)strcspn(type, " "), type,
                      type + strcspn(type, " "));
        return;
    }
    const char *opcode = text_between(r, text, rest);
    texts words = split(r, opcode, ".");
    const char *function = NULL;
    for (int i = 0; i < r->table.count && !function; i++) {
        function = match(r, &r->table.at[i], words);
    }
    strbuf_puts(r->out, "{");
    if (function) {
        emit_call(r, function, split_operands(r, arena_printf(&r->arena, "%s", rest)));
    } else {
        /* As with ptxas, that is an error only in code that a kernel reaches. */
        strbuf_printf(r->out,
                      "__attribute__((error(\"the emulator has, under this --gpu-architecture, no "
                      "row in tests/emulator/device for %s\"))) void lacking_%d(); lacking_%d();",
                      opcode, r->statements, r->statements);
    }
    strbuf_puts(r->out, "} ");
}

static void emit_instructions(rewriter *r, const char *at) {
    for (at = skip_space(at); *at; at = skip_space(at)) {
        if (strchr("{};", *at)) {
            strbuf_append(r->out, at++, 1);
        } else {
            const char *end = find_outside(at, ";");
            emit_instruction(r, text_between(r, at, end));
            at = end;
        }
    }
}

/* `statement` is what is between the parentheses. */
static void emit_asm(rewriter *r, const char *statement) {
    texts sections = split(r, statement, ":");
    strbuf results = {0};
    int number = 0;
    r->statements++;
    strbuf_puts(r->out, "do { ");
    for (int section = 1; section < MIN(sections.count, 3); section++) {
        texts operands = split(r, sections.at[section], ",");
        for (int i = 0; i < operands.count; i++, number++) {
            const char *constraint = unquote(r, operands.at[i]);
            const char *kind = constraint + strspn(constraint, "=+&");
            const char *value = find_outside(operands.at[i], "(");
            if (*kind == 'n') {
                strbuf_printf(r->out, "constexpr long long emu_%d = %s; ", number, value);
            } else if (*constraint == '=') {
                strbuf_printf(r->out, "emu::constraint::%s emu_%d = 0; ", kind, number);
            } else {
                strbuf_printf(r->out, "auto emu_%d = emu::to_register<emu::constraint::%s>(%s); ",
                              number, kind, value);
            }
            if (section == 1) {
                strbuf_printf(&results, "emu::from_register(%s, emu_%d); ", value, number);
            }
        }
    }
    emit_instructions(r, sections.count ? unquote(r, sections.at[0]) : "");
    strbuf_printf(r->out, "%s} while (0)", results.text ? results.text : "");
    strbuf_free(&results);
}

/* ---- The source */

/* Passes over text, but for its line breaks and line marks. */
static const char *drop_until(rewriter *r, const char *at, const char *end) {
    for (; at < end; at++) {
        if (*at == '\n') {
            strbuf_append(r->out, at, at[1] == '#' ? 1 + strcspn(at + 1, "\n") : 1);
        }
    }
    return end;
}

static const char *after_parentheses(const char *open) {
    const char *close = find_outside(open + 1, ")");
    return close + (*close != 0);
}

/* `at` is after __shared__. The array becomes a name for the running block's memory. */
static const char *rewrite_shared(rewriter *r, const char *at) {
    const char *end = find_outside(at, ";");
    const char *bracket = find_outside(at, "[;");
    if (*bracket != '[' || *skip_space(bracket + 1) != ']') {
        strbuf_puts(r->out, "int emu_static_shared; ");
        strbuf_puts(r->out, "static_assert(false, \"the emulator has only shared memory of the "
                            "form extern __shared__ T name[]\");");
        return drop_until(r, at, end);
    }
    const char *name = bracket;
    while (in_name(name[-1])) {
        name--;
    }
    if (token_is(skip_space(at), "__attribute__")) {
        at = drop_until(r, at, after_parentheses(find_outside(at, "(")));
    }
    strbuf_printf(r->out, " %s *%s __asm__(\"emu_shared\")", text_between(r, at, name),
                  text_between(r, name, bracket));
    return drop_until(r, at, end);
}

/* `at` is after __grid_constant__. The parameter becomes a reference to the launch's one copy. */
static const char *rewrite_grid_constant(rewriter *r, const char *at) {
    const char *name = find_outside(at, ",)");
    while (name > at && !in_name(name[-1])) {
        name--;
    }
    while (name > at && in_name(name[-1])) {
        name--;
    }
    strbuf_printf(r->out, "%.*s&", (int)(name - at), at);
    return name;
}

/* Handles the token at `at` and what belongs to it. Returns where to go on. */
static const char *rewrite_token(rewriter *r, const char *at) {
    const char *end = token_end(at);
    const char *next = in_name(*at) ? skip_space(end) : end;
    if (token_is(at, "asm") || token_is(at, "__asm__")) {
        next = find_outside(next, "(");
        emit_asm(r, inside_brackets(r, next));
        return drop_until(r, at, after_parentheses(next));
    }
    if (token_is(at, "__ptx__")) {
        texts row = split(r, inside_brackets(r, next), ",");
        if (row.count == 2) {
            LIST_PUSH(&r->arena, r->table, (instruction){row.at[0], unquote(r, row.at[1])});
        }
        return drop_until(r, at, after_parentheses(next));
    }
    if (token_is(at, "__launch_bounds__")) {
        r->bounds = inside_brackets(r, next);
        return drop_until(r, at, after_parentheses(next));
    }
    if (token_is(at, "__shared__")) {
        return rewrite_shared(r, end);
    }
    if (token_is(at, "__grid_constant__")) {
        return rewrite_grid_constant(r, end);
    }
    if (token_is(at, "__global__")) {
        r->in_kernel_head = true;
        strbuf_puts(r->out, "__attribute__((noinline))"); /* So that backtraces name it. */
        return end;
    }
    if (r->in_kernel_head && in_name(*at) && *next == '(' && *at != '_') {
        const char *name = text_between(r, at, end);
        strbuf_printf(&r->descriptors,
                      "extern \"C\" __attribute__((visibility(\"default\"))) const emu_kernel "
                      "emu_kernel_%s = emu::describe<%s>(%s, %s);\n",
                      name, name, name, r->bounds ? r->bounds : "1024");
        r->in_kernel_head = false;
        r->bounds = NULL;
    }
    strbuf_append(r->out, at, (size_t)(end - at));
    return end;
}

void rewrite_source(const char *source, strbuf *out) {
    rewriter r = {.out = out};
    while (*source) {
        source = rewrite_token(&r, source);
    }
    strbuf_printf(out, "\n%s", r.descriptors.text ? r.descriptors.text : "");
    strbuf_free(&r.descriptors);
    arena_free(&r.arena);
}
