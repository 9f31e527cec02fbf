#include "hub/settings.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/strbuf.h"
#include "base/util.h"

enum { DEFAULT_TIMEOUT_S = 10, TIMEOUT_LIMIT_S = 600, TOKENS_LIMIT_BYTES = 1 << 20 };

/* An empty variable counts as unset. */
static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* Picks the variable to read. huggingface_hub falls back to an older name for some. */
static const char *current_name(const char *name, const char *older) {
    return variable(name) ? name : older;
}

/* The value of the $NAME or ${NAME} that `text` begins with, or NULL. */
static const char *referenced_value(arena *a, const char *text, size_t *length) {
    static const char word[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
    if (*text != '$') {
        return NULL;
    }
    bool braced = text[1] == '{';
    const char *name = text + 1 + braced;
    size_t letters = strspn(name, word);
    *length = letters + (braced ? 3 : 1);
    return braced && name[letters] != '}' ? NULL : getenv(arena_strndup(a, name, letters));
}

/* Expands ~ and $NAME as huggingface_hub does, since service files and containers set variables
 * without a shell. */
static const char *expand_path(arena *a, const char *path) {
    const char *home = variable("HOME");
    strbuf text = {0};
    if (home && path[0] == '~' && (path[1] == '/' || !path[1])) {
        strbuf_puts(&text, home);
        path++;
    }
    while (*path) {
        size_t length = 0;
        const char *value = referenced_value(a, path, &length);
        strbuf_append(&text, value ? value : path, value ? strlen(value) : 1);
        path += value ? length : 1;
    }
    const char *kept = text.length ? arena_strndup(a, text.text, text.length) : NULL;
    strbuf_free(&text);
    return kept;
}

static const char *path_variable(arena *a, const char *name) {
    return variable(name) ? expand_path(a, variable(name)) : NULL;
}

static bool flag_variable(const char *name) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = variable(name);
    for (int i = 0; value && i < COUNT_OF(yes); i++) {
        if (strcasecmp(value, yes[i]) == 0) {
            return true;
        }
    }
    return false;
}

static int timeout_variable(const char *name) {
    const char *value = variable(name);
    long seconds = value ? strtol(value, NULL, 10) : 0;
    return seconds > 0 ? (int)MIN(seconds, TIMEOUT_LIMIT_S) : DEFAULT_TIMEOUT_S;
}

/* The variable `name`, else `leaf` in the Hugging Face home folder. */
static const char *path_under_home(arena *a, const char *name, const char *leaf) {
    const char *path = path_variable(a, name);
    if (path) {
        return path;
    }
    char *fallback = user_cache_path("huggingface");
    const char *home = path_variable(a, "HF_HOME");
    if (!home && fallback) {
        home = expand_path(a, fallback);
    }
    free(fallback);
    return home ? arena_printf(a, "%s/%s", home, leaf) : NULL;
}

/* Only the first word is kept, since a line break would start another HTTP header. */
static const char *first_word(arena *a, const char *text) {
    static const char spaces[] = " \t\r\n";
    text += strspn(text, spaces);
    return *text ? arena_strndup(a, text, strcspn(text, spaces)) : NULL;
}

/* NULL when the file cannot be read. */
static char *read_file(arena *a, const char *path) {
    char *text = NULL;
    size_t length = 0;
    if (!path || file_read_text(path, TOKENS_LIMIT_BYTES, &text, &length, NULL) != FATA_OK) {
        return NULL;
    }
    char *kept = arena_strndup(a, text, length);
    free(text);
    return kept;
}

/* Beside the token's file, `hf auth login` keeps an INI file with a section for each login. */
static const char *read_profile(arena *a, const char *token_path, const char *profile) {
    static const char key[] = "hf_token";
    const char *slash = strrchr(token_path, '/');
    int folder_bytes = slash ? (int)(slash + 1 - token_path) : 0;
    char *rest = read_file(a, arena_printf(a, "%.*sstored_tokens", folder_bytes, token_path));
    const char *heading = arena_printf(a, "[oauth-%s]", profile);
    bool in_section = false;
    while (rest) {
        const char *line = strsep(&rest, "\n");
        line += strspn(line, " \t");
        if (*line == '[') {
            in_section = strncmp(line, heading, strlen(heading)) == 0;
        } else if (in_section && strncasecmp(line, key, strlen(key)) == 0) {
            const char *sign = line + strlen(key) + strspn(line + strlen(key), " \t");
            if (*sign == '=' || *sign == ':') {
                return first_word(a, sign + 1);
            }
        }
    }
    return NULL;
}

/* With HF_PROFILE set, no other source is tried, so that another account is never used by
 * mistake. */
static void read_token(arena *a, hub_settings *s) {
    const char *path = path_under_home(a, "HF_TOKEN_PATH", "token");
    const char *profile = variable("HF_PROFILE");
    const char *name = current_name("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (profile) {
        s->token_source = "HF_PROFILE";
        s->token = path ? read_profile(a, path, profile) : NULL;
        s->lacks_profile = !s->token;
    } else if (variable(name)) {
        s->token_source = name;
        s->token = first_word(a, variable(name));
    } else {
        const char *text = read_file(a, path);
        s->token_source = path;
        s->token = text ? first_word(a, text) : NULL;
    }
}

hub_settings hub_settings_read(arena *a) {
    const char *endpoint = variable("HF_ENDPOINT");
    endpoint = endpoint ? endpoint : "https://huggingface.co";
    size_t length = strlen(endpoint);
    while (length && endpoint[length - 1] == '/') {
        length--;
    }
    hub_settings settings = {
        .cache = path_under_home(a, current_name("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub"),
        .endpoint = arena_strndup(a, endpoint, length),
        .offline = flag_variable(current_name("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")),
        .metadata_timeout_s = timeout_variable("HF_HUB_ETAG_TIMEOUT"),
        .download_timeout_s = timeout_variable("HF_HUB_DOWNLOAD_TIMEOUT"),
    };
    if (!flag_variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
        read_token(a, &settings);
    }
    return settings;
}
