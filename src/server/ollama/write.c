/* Writes the responses of Ollama's API. */
#include <inttypes.h>
#include <time.h>

#include "server/metrics.h"
#include "server/ollama/context.h"
#include "server/ollama/ollama.h"

enum { DIGEST_DIGITS = 64 };
/* Clients compare the version with the release of Ollama that brought what they need. This is the
 * first that had all of this server's APIs. */
#define OLLAMA_VERSION "0.14.0"

static void put_texts(FILE *out, const char *content_key, const event_queue *q) {
    fprintf(out, ", \"%s\": ", content_key);
    events_put_text(out, q, FATA_EVENT_CONTENT);
    if (events_have(q, FATA_EVENT_REASONING)) {
        fputs(", \"thinking\": ", out);
        events_put_text(out, q, FATA_EVENT_REASONING);
    }
}

static void put_message(FILE *out, choice *c) {
    const event_queue *q = &c->parser.events;
    fputs(", \"message\": {\"role\": \"assistant\"", out);
    put_texts(out, "content", q);
    bool has_calls = false;
    for (int i = 0; i < q->count; i++) {
        const reply_event *e = &q->at[i];
        if (e->kind == FATA_EVENT_CALL) {
            fprintf(out, "%s{\"id\": \"call_%s\", \"function\": {\"index\": %d",
                    has_calls ? ", " : ", \"tool_calls\": [", e->id, e->call);
            put_text_member(out, "name", e->text);
            fprintf(out, ", \"arguments\": %s}}", e[1].text.at);
            has_calls = true;
        }
    }
    fputs(has_calls ? "]}" : "}", out);
}

static void put_generated(FILE *out, choice *c) {
    put_texts(out, "response", &c->parser.events);
}

/* Durations are in nanoseconds. */
static void put_totals(FILE *out, const response *resp, const choice *c) {
    const char *reason = resp->choice_count == 0 ? "load" : c->hit_token_limit ? "length" : "stop";
    fprintf(out,
            ", \"done\": true, \"done_reason\": \"%s\", \"total_duration\": %.0f, "
            "\"load_duration\": 0, \"prompt_eval_count\": %" PRId64
            ", \"prompt_eval_duration\": %.0f, \"eval_count\": %" PRId64
            ", \"eval_duration\": %.0f",
            reason, (now_seconds() - resp->begun) * 1e9, resp->prompt_tokens, resp->prompt_ms * 1e6,
            resp->reply_tokens, resp->decode_ms * 1e6);
}

/* Writes one line of the response. If `c` is NULL, it is the final line, which has "done": true. */
static void put_line(FILE *out, response *resp, choice *c, void (*put_text_of)(FILE *, choice *)) {
    bool is_last = !c;
    choice none = {0};
    c = c ? c : resp->choice_count > 0 ? resp->choices : &none;
    fputs("{\"created_at\": \"", out);
    put_date(out, time(NULL));
    fputc('"', out);
    put_text_member(out, "model", strview_of(resp->served->name));
    put_text_of(out, c);
    if (buffer_view(&c->logprobs[0]).length > 0) {
        put_list_member(out, "logprobs", &c->logprobs[0]);
    }
    if (is_last && resp->params.returns_tokens) {
        context_put(out, resp, c);
    }
    if (is_last) {
        put_totals(out, resp, c);
    }
    fputs(is_last ? "}\n" : ", \"done\": false}\n", out);
}

/* The final line already reports the end, so a choice's last delta is written only if it has
 * something else to say. */
static bool is_worth_a_line(choice *c) {
    return !c->has_ended || choice_unsent_bytes(c) > 0;
}

static void put_chat_delta(FILE *out, response *resp, choice *c) {
    if (is_worth_a_line(c)) {
        put_line(out, resp, c, put_message);
    }
}

static void put_generate_delta(FILE *out, response *resp, choice *c) {
    if (is_worth_a_line(c)) {
        put_line(out, resp, c, put_generated);
    }
}

static void put_chat_end(FILE *out, response *resp) {
    put_line(out, resp, NULL, put_message);
}

static void put_generate_end(FILE *out, response *resp) {
    put_line(out, resp, NULL, put_generated);
}

const endpoint ollama_chat = {ollama_read_chat, choice_add_logprobs, put_chat_delta, put_chat_end,
                              .put_body = put_chat_end};
const endpoint ollama_generate = {ollama_read_generate, choice_add_logprobs, put_generate_delta,
                                  put_generate_end, .put_body = put_generate_end};

/* Leaves the object open. */
static void put_details(FILE *out, const served_model *s) {
    fputs("{\"modified_at\": \"", out);
    put_date(out, s->created);
    fputs("\", \"details\": {\"parent_model\": \"\", \"format\": \"safetensors\", \"family\": "
          "\"fata\", \"families\": [\"fata\"], \"parameter_size\": \"\"",
          out);
    put_text_member(out, "quantization_level", strview_of(fata_info(s->model)->weight_format));
    fputc('}', out);
}

/* Leaves the list and its one object open. */
static void put_listing(FILE *out, const served_model *s) {
    fputs("{\"models\": [", out);
    put_details(out, s);
    put_text_member(out, "name", strview_of(s->name));
    put_text_member(out, "model", strview_of(s->name));
    /* The weights are not hashed. The digest still has all its digits, since clients shorten it
     * without checking its length. */
    fprintf(out, ", \"size\": %" PRId64 ", \"digest\": \"%0*d\"", fata_info(s->model)->weight_bytes,
            DIGEST_DIGITS, 0);
}

void ollama_put_tags(FILE *out, const served_model *s) {
    put_listing(out, s);
    fputs("}]}", out);
}

/* The model is never unloaded. */
void ollama_put_running(FILE *out, const served_model *s) {
    const fata_model_info *info = fata_info(s->model);
    bool is_on_gpu = strstr(info->device, ", sm_") != NULL;
    put_listing(out, s);
    fprintf(out,
            ", \"size_vram\": %" PRId64
            ", \"context_length\": %d, \"expires_at\": \"2200-01-01T00:00:00Z\"}]}",
            is_on_gpu ? info->weight_bytes : 0, info->context);
}

static void put_show(FILE *out, response *resp) {
    const served_model *s = resp->served;
    buffer probe = {0};
    bool fills = prompt_infill(s, strview_of(""), strview_of(""), &probe);
    buffer_close(&probe);
    put_details(out, s);
    fprintf(out,
            ", \"model_info\": {\"general.architecture\": \"fata\", \"fata.context_length\": %d, "
            "\"fata.vocab_size\": %d}, \"capabilities\": [\"completion\"%s%s%s]}\n",
            fata_info(s->model)->context, fata_info(s->model)->vocabulary,
            fata_has_chat_template(s->tokenizer) ? ", \"tools\"" : "",
            s->thinks ? ", \"thinking\"" : "", fills ? ", \"insert\"" : "");
}

static void put_pulled(FILE *out, response *resp) {
    (void)resp;
    fputs("{\"status\": \"success\"}\n", out);
}

const endpoint ollama_show = {.read = ollama_read_show, .put_body = put_show};
const endpoint ollama_pull = {
    .read = ollama_read_pull, .put_stream_end = put_pulled, .put_body = put_pulled};

void ollama_put_version(FILE *out, const served_model *s) {
    (void)s;
    fprintf(out, "{\"version\": \"" OLLAMA_VERSION "\", \"fata_version\": \"%s\"}", fata_version());
}
