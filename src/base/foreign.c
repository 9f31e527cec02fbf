#include "base/foreign.h"

#include <string.h>

#include "base/util.h"

#define MAGIC(text) text, sizeof(text) - 1

const char *foreign_format(const char *bytes, size_t size) {
    static const char page[] = "a web page; download the file again";
    static const char wide[] = "UTF-16 text; save it as UTF-8";
    static const struct {
        const char *magic;
        size_t length;
        const char *description;
    } formats[] = {
        {MAGIC("version https://git-lfs"), "a Git LFS pointer; run `git lfs pull`"},
        {MAGIC("GGUF"), "a GGUF file; only safetensors is supported"},
        {MAGIC("PK\3\4"), "a zip archive, as torch.save writes; only safetensors is supported"},
        {MAGIC("\x80\2\x8a\n"),
         "a pickle file, as torch.save writes; only safetensors is supported"},
        {MAGIC("\0\0\0\0\0\0\0\0"), "blank at its start, as an unfinished download is"},
        {MAGIC("<!DOCTYPE"), page},
        {MAGIC("<!doctype"), page},
        {MAGIC("<html"), page},
        {MAGIC("\xFF\xFE"), wide},
        {MAGIC("\xFE\xFF"), wide},
    };
    for (int i = 0; i < COUNT_OF(formats); i++) {
        if (size >= formats[i].length && memcmp(bytes, formats[i].magic, formats[i].length) == 0) {
            return formats[i].description;
        }
    }
    return NULL;
}
