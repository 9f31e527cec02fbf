/* NVRTC's interface, on g++: preprocess, rewrite, and compile to a shared object. The headers in
 * device/ are read from the source tree, so a change to them needs no build. */
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/util.h"
#include "device/machine.h"
#include "rewrite.h"

enum { NVRTC_OK = 0, NVRTC_INVALID_INPUT = 3, NVRTC_COMPILATION = 6 };

typedef struct {
    arena arena;
    strbuf source, log, image;
    const char *folder; /* Temporary. */
} program;

static bool append_file(const char *path, strbuf *out) {
    char *bytes = NULL;
    size_t size = 0;
    bool found = file_read(path, INT32_MAX, &bytes, &size, NULL) == FATA_OK;
    strbuf_append(out, found ? bytes : "", size);
    free(bytes);
    return found;
}

/* A copy of this library in a folder that is named like 12040 claims that version. */
static int claimed_version(void) {
    static const char here = 0;
    Dl_info info;
    const char *path = dladdr(&here, &info) ? info.dli_fname : "";
    const char *folder = memrchr(path, '/', strlen(path) - strlen(basename(path)) - 1);
    long version = folder ? strtol(folder + 1, NULL, 10) : 0;
    const char *claimed = getenv("FATA_EMULATOR_NVRTC");
    return (int)(claimed ? strtol(claimed, NULL, 10) : version);
}

/* `archs` may be NULL. */
static int list_archs(int *archs) {
    static const struct {
        int arch, since;
    } known[] = {{75, 0},      {80, 0},      {86, 0},      {87, 0},
                 {89, 0},      {90, 0},      {100, 12080}, {101, 12080},
                 {103, 12090}, {110, 13000}, {120, 12080}, {121, 12090}};
    int version = claimed_version();
    int count = 0;
    for (int i = 0; i < COUNT_OF(known); i++) {
        bool is_known = !version || version >= known[i].since;
        if (is_known && archs) {
            archs[count] = known[i].arch;
        }
        count += is_known;
    }
    return count;
}

EMU_API int nvrtcGetNumSupportedArchs(int *count) {
    *count = list_archs(NULL);
    return NVRTC_OK;
}

EMU_API int nvrtcGetSupportedArchs(int *archs) {
    list_archs(archs);
    return NVRTC_OK;
}

static bool knows(int arch) {
    int archs[32];
    int count = list_archs(archs);
    while (count > 0 && archs[count - 1] != arch) {
        count--;
    }
    return count > 0;
}

/* The minor version is a hash of the emulator, so no cache confuses its kernels with real ones or
 * with those of an older emulator. */
EMU_API int nvrtcVersion(int *major, int *minor) {
    static const char *const headers[] = {DEVICE_FOLDER "/machine.h", DEVICE_FOLDER "/cuda.hpp",
                                          DEVICE_FOLDER "/ptx.hpp", DEVICE_FOLDER "/hopper.hpp"};
    int claimed = claimed_version();
    if (claimed) {
        *major = claimed / 1000;
        *minor = claimed % 1000 / 10;
        return NVRTC_OK;
    }
    strbuf all = {0};
    Dl_info info;
    append_file(dladdr(headers, &info) ? info.dli_fname : "", &all);
    for (int i = 0; i < COUNT_OF(headers); i++) {
        append_file(headers[i], &all);
    }
    *major = 13;
    *minor = 1000 + (int)(hash_bytes(all.text, all.length, 0) % 1000000000);
    strbuf_free(&all);
    return NVRTC_OK;
}

/* Fata heads each file that it pastes with "// ---- name". Messages then name that file. */
static void append_with_line_marks(strbuf *out, const char *source) {
    static const char heading[] = "// ---- ";
    strbuf_puts(out, "#line 1 \"fata.cu\"\n");
    for (int line = 1; *source; line++) {
        size_t length = strcspn(source, "\n");
        if (strncmp(source, heading, strlen(heading)) != 0) {
            strbuf_printf(out, "%.*s\n", (int)length, source);
        } else if (memchr(source, '.', length)) {
            strbuf_printf(out, "#line 1 \"%.*s\"\n", (int)(length - strlen(heading)),
                          source + strlen(heading));
        } else {
            strbuf_printf(out, "#line %d \"fata.cu\"\n", line + 1);
        }
        source += length + (source[length] != 0);
    }
}

EMU_API int nvrtcCreateProgram(program **out, const char *source, const char *name, int headers,
                               const void *contents, const void *names) {
    (void)name, (void)contents, (void)names;
    if (headers) {
        return NVRTC_INVALID_INPUT;
    }
    *out = xcalloc(1, sizeof **out);
    append_with_line_marks(&(*out)->source, source);
    return NVRTC_OK;
}

EMU_API int nvrtcDestroyProgram(program **p) {
    strbuf_free(&(*p)->source);
    strbuf_free(&(*p)->log);
    strbuf_free(&(*p)->image);
    arena_free(&(*p)->arena);
    free(*p);
    *p = NULL;
    return NVRTC_OK;
}

static const char *path_of(program *p, const char *name) {
    return arena_printf(&p->arena, "%s/%s", p->folder, name);
}

/* Runs g++ on `input`, and appends what it makes to `output`. `flags` are separated by spaces, and
 * `last` is one more argument. */
static bool run_compiler(program *p, const char *flags, const char *last, const char *input_name,
                         const strbuf *input, strbuf *output) {
    const char *paths[] = {path_of(p, input_name), path_of(p, "output"), path_of(p, "log")};
    const char *words[64] = {"g++", "-std=c++17", "-w", paths[0], "-o", paths[1]};
    int count = 6;
    char *rest = arena_printf(&p->arena, "%s", flags);
    while (rest) {
        words[count++] = strsep(&rest, " ");
    }
    words[count] = last;

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, paths[2], O_WRONLY | O_CREAT, 0600);
    pid_t child;
    int status = -1;
    if (file_write_atomic(paths[0], input->text, input->length, NULL) != FATA_OK ||
        posix_spawnp(&child, words[0], &actions, NULL, (char *const *)words, environ) != 0) {
        strbuf_printf(&p->log, "the emulator cannot run g++ in %s; is it installed?", p->folder);
    } else {
        waitpid(child, &status, 0);
        append_file(paths[2], &p->log);
    }
    posix_spawn_file_actions_destroy(&actions);
    bool made = status == 0 && append_file(paths[1], output);
    for (int i = 0; i < COUNT_OF(paths); i++) {
        unlink(paths[i]);
    }
    return made;
}

static bool compile(program *p, int arch, bool is_sm_90a) {
    static const char flags[] =
        "-O1 -gdwarf-4 -g1 -pipe -shared -fPIC -nostdlib -fmax-errors=3 "
        "-fno-diagnostics-show-caret -Wno-narrowing "
        "-fvisibility=hidden -fno-gnu-unique -fno-exceptions -fno-rtti -fno-threadsafe-statics "
        "-fno-strict-aliasing -fwrapv -ffp-contract=off -fno-math-errno -fno-omit-frame-pointer "
        "-fno-plt -fsanitize=alignment -fsanitize-undefined-trap-on-error -Wl,--no-undefined "
        "-lm -lc -lgcc";
    strbuf expanded = {0};
    strbuf rewritten = {0};
    strbuf object = {0};
    const char *defines = arena_printf(&p->arena, "-E -D__CUDA_ARCH__=%d0 %s-include", arch,
                                       is_sm_90a ? "-D__CUDA_ARCH_FEAT_SM90_ALL " : "");
    bool made =
        run_compiler(p, defines, DEVICE_FOLDER "/cuda.hpp", "kernel.cpp", &p->source, &expanded);
    if (made) {
        rewrite_source(expanded.text, &rewritten);
        made = run_compiler(p, flags, DRIVER_PATH, "kernel.ii", &rewritten, &object);
    }
    if (made) {
        emu_image header = {EMU_IMAGE_MAGIC, object.length};
        strbuf_append(&p->image, (const char *)&header, sizeof header);
        strbuf_append(&p->image, object.text, object.length);
    }
    strbuf_free(&expanded);
    strbuf_free(&rewritten);
    strbuf_free(&object);
    return made;
}

EMU_API int nvrtcCompileProgram(program *p, int count, const char *const *options) {
    static const char architecture[] = "--gpu-architecture=sm_";
    int arch = 90;
    char *suffix = "";
    for (int i = 0; i < count; i++) {
        if (strncmp(options[i], architecture, strlen(architecture)) == 0) {
            arch = (int)strtol(options[i] + strlen(architecture), &suffix, 10);
        }
    }
    if (!knows(arch) || (*suffix && arch < 90)) {
        strbuf_puts(&p->log, "invalid value for --gpu-architecture");
        return NVRTC_INVALID_INPUT;
    }
    const char *temporary = getenv("TMPDIR");
    p->folder = mkdtemp(arena_printf(&p->arena, "%s/fata-emulator-XXXXXX",
                                     temporary && *temporary ? temporary : "/tmp"));
    if (!p->folder) {
        strbuf_puts(&p->log, "the emulator cannot make a temporary folder");
        return NVRTC_COMPILATION;
    }
    bool made = compile(p, arch, arch == 90 && *suffix == 'a');
    rmdir(p->folder);
    if (!made) {
        /* Fata's own message has room for only the beginning. */
        fputs(p->log.text ? p->log.text : "", stderr);
    }
    return made ? NVRTC_OK : NVRTC_COMPILATION;
}

EMU_API int nvrtcGetProgramLogSize(const program *p, size_t *size) {
    *size = p->log.length + 1;
    return NVRTC_OK;
}

EMU_API int nvrtcGetProgramLog(const program *p, char *log) {
    memcpy(log, p->log.text ? p->log.text : "", p->log.length + 1);
    return NVRTC_OK;
}

EMU_API int nvrtcGetCUBINSize(const program *p, size_t *size) {
    *size = p->image.length;
    return NVRTC_OK;
}

EMU_API int nvrtcGetCUBIN(const program *p, char *cubin) {
    memcpy(cubin, p->image.text ? p->image.text : "", p->image.length);
    return NVRTC_OK;
}
