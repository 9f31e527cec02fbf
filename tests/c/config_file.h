/* A model of random weights, by the text of its config. */
#ifndef FATA_TESTS_CONFIG_FILE_H
#define FATA_TESTS_CONFIG_FILE_H

#include "checks.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"

typedef struct {
    char name[32]; /* The model's. */
} config_file;

static inline config_file config_file_new(const char *text) {
    config_file f = {"random:/tmp/fata-config-XXXXXX"};
    char *path = strchr(f.name, '/');
    close(mkstemp(path));
    fata_error err;
    assert_ok(file_write_atomic(path, text, strlen(text), &err), &err);
    return f;
}

static inline void config_file_remove(const config_file *f) {
    unlink(strchr(f->name, '/'));
}

#endif
