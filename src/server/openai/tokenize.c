/* vLLM's /tokenize and /detokenize. */
#include "app/json_write.h"
#include "server/openai/openai.h"

static bool read_tokenize(request_params *params, const served_model *s, fields *request) {
    static const ignored_key ignored[] = {{"return_token_strs", "false"}, {0}};
    if (field_any(request, "messages")) {
        return openai_read_chat(params, s, request);
    }
    served_model_check_name(s, field_string(request, "model"), request->error);
    params->is_bare = !field_flag(request, "add_special_tokens", true);
    strview text = string_of(field_required(request, "prompt", json_type_string));
    return fields_ignore_rest(request, ignored) && params_add_text(params, s, text, request->error);
}

static void put_tokens(FILE *out, response *resp) {
    const encoded_prompt *prompt = &resp->params.prompts[0];
    fprintf(out, "{\"count\": %zu, \"max_model_len\": %d, \"tokens\": ", prompt->count,
            fata_info(resp->served->model)->context);
    json_put_ids(out, prompt->tokens, prompt->count);
    fputs("}\n", out);
}

/* The text is kept as the prompt's echo. */
static bool read_detokenize(request_params *params, const served_model *s, fields *request) {
    served_model_check_name(s, field_string(request, "model"), request->error);
    field_required(request, "tokens", json_type_array);
    token_list ids = field_tokens(s, request, "tokens");
    params_add_tokens(params, s, ids.tokens, ids.count);
    if (!fields_ignore_rest(request, NULL)) {
        return false;
    }
    char *text = NULL;
    size_t length = 0;
    fata_error err;
    fata_status status =
        fata_detokenize(s->tokenizer, ids.tokens, ids.count, true, &text, &length, &err);
    buffer_add(&params->prompts[0].echo, (strview){text, length});
    fata_free(text);
    return api_error_check(request->error, "", status, &err);
}

static void put_text(FILE *out, response *resp) {
    fputs("{\"prompt\": ", out);
    json_put_text(out, buffer_view(&resp->params.prompts[0].echo));
    fputs("}\n", out);
}

const endpoint openai_tokenize = {.read = read_tokenize, .put_body = put_tokens};
const endpoint openai_detokenize = {.read = read_detokenize, .put_body = put_text};
