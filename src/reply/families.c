#include "reply/families.h"

#include "base/util.h"

/* A tool's name, up to whatever follows it in any form. */
#define NAME "(?<name>[^\\s<>\\[{(\"`][^\\n<>\\[{(\"`]{0,127})"
#define CALL_OBJECT "(?=\\{\\s*\"(?:name|type|id|arguments|parameters)\")"

/* A reply that begins with a spelled <think> can mean nothing else. */
const region_spec think_region = {
    HOLDS_REASONING, .open = "<think>", .close = "</think>", .leads = true, .may_be_spelled = true,
};

static const region_spec hermes = {
    HOLDS_OBJECT,
    .open = "<tool_call>",
    .next = "(?<=\\})\\s*,?\\s*" CALL_OBJECT,
    .close = "</tool_call>",
};

static const region_spec llama = {
    HOLDS_OBJECT,
    .open = "(?:<\\|python_tag\\|>\\s*)?" CALL_OBJECT,
    .next = "(?:(?<=\\})\\s*,?|\\s*;)\\s*" CALL_OBJECT,
    .leads = true,
};

/* Only one line end belongs to each tag, so that a value keeps its indentation. */
static const region_spec qwen_xml = {
    HOLDS_TAGS,
    .open = "<tool_call>\\s*<function=" NAME ">",
    .key = "<parameter=(?<key>[^>\\n]{1,256})>\\n?",
    .value_end = "\\n?</parameter>(?=\\s*(?:<parameter=|</function>|</tool_call>|\\z))",
    .stray = "</function>\\s*</tool_call>",
    .end = "</function>|(?=</tool_call>)",
    .next = "(?<=</function>)\\s*<function=" NAME ">",
    .close = "</tool_call>",
};

static const region_spec glm = {
    HOLDS_TAGS,
    .open = "<tool_call>\\s*" NAME,
    .key = "<arg_key>(?<key>[^<]{1,256})</arg_key>\\s*<arg_value>",
    .value_end = "</arg_value>",
    .stray = "</tool_call>",
    .end = "</tool_call>",
};

static const region_spec mistral_think = {
    HOLDS_REASONING,
    .open = "\\[THINK\\]",
    .close = "\\[/THINK\\]",
    .leads = true,
};
static const region_spec mistral_list = {
    HOLDS_OBJECT,
    .open = "\\[TOOL_CALLS\\]\\s*\\[?\\s*(?=\\{)",
    .next = ",\\s*" CALL_OBJECT,
    .close = "(?<=\\})\\s*\\](?!\\s*[,}\\]])",
};
static const region_spec mistral = {
    HOLDS_ARGUMENTS,
    .open = "\\[TOOL_CALLS\\]\\s*" NAME "(?:\\[CALL_ID\\]\\w*)?(?:\\[ARGS\\])?",
};

/* A message's header has its channel and its recipient in either order, and perhaps a type. */
#define HARMONY_START "(?:<\\|start\\|>assistant\\s*)?"
#define HARMONY_REST \
    "(?:[^<]{0,24}(?:<\\|channel\\|>|<\\|constrain\\|>)){0,3}[^<]{0,24}<\\|message\\|>"
static const region_spec harmony_think = {
    HOLDS_REASONING,
    .open = HARMONY_START "<\\|channel\\|>analysis<\\|message\\|>",
    .close = "<\\|end\\|>",
    .join = "\n",
};
static const region_spec harmony = {
    HOLDS_ARGUMENTS,
    .open = HARMONY_START "(?:<\\|channel\\|>\\w+\\s+)?to=(?:functions\\.)?"
                          "(?<name>[^\\s<]{1,128}+)" HARMONY_REST,
};
static const region_spec harmony_content = {
    HOLDS_CONTENT,
    .close = HARMONY_START "<\\|channel\\|>(?:final|commentary)" HARMONY_REST
                           "|<\\|end\\|>|<\\|return\\|>|<\\|call\\|>",
    .join = "\n",
};

static const region_spec gemma_think = {
    HOLDS_REASONING,
    .open = "<\\|channel>thought\\b",
    .close = "<channel\\|>",
};
static const region_spec gemma = {
    HOLDS_ARGUMENTS,
    .open = "<\\|tool_call>call:" NAME,
    .quote_open = "<\\|\"\\|>",
    .quote_close = "<\\|\"\\|>",
    .close = "<tool_call\\|>",
};

/* V3 and R1 write "function" where V3.1 has the name, and a fence around the arguments. */
#define DEEPSEEK_CALL \
    "<｜tool▁call▁begin｜>(?|function<｜tool▁sep｜>" NAME "\\s*```json|" NAME "<｜tool▁sep｜>)"
#define DEEPSEEK_END "(?:```\\s*)?<｜tool▁call▁end｜>\\s*"
static const region_spec deepseek = {
    HOLDS_ARGUMENTS,
    .open = "<｜tool▁calls▁begin｜>\\s*" DEEPSEEK_CALL,
    .next = "(?:" DEEPSEEK_END ")?" DEEPSEEK_CALL,
    .close = DEEPSEEK_END "(?:<｜tool▁calls▁end｜>)?",
};

/* A mask's free text ends at the token ｜DSML｜, and so may lack the bracket before it. */
#define DSML_CALL "<｜DSML｜ ?invoke name=\"" NAME "\">"
static const region_spec dsml = {
    HOLDS_TAGS,
    .open = "<?｜DSML｜ ?\\w*calls>\\s*" DSML_CALL,
    .key = "<｜DSML｜ ?parameter name=\"(?<key>[^\"]{1,256})\""
           "(?: string=\"(?<value>true|false)\")?>",
    .value_end = "(?:</)?｜DSML｜ ?parameter>",
    .stray = "</｜DSML｜ ?invoke>",
    .end = "</｜DSML｜ ?invoke>",
    .next = DSML_CALL,
    .close = "</｜DSML｜ ?\\w*calls>",
};

static const region_spec lfm = {
    HOLDS_ARGUMENTS,
    .open = "<\\|tool_call_start\\|>\\s*\\[?\\s*(?<name>[\\w.-]{0,128})",
    .next = ",\\s*(?<name>[\\w.-]{1,128})(?=\\()",
    .close = "\\]?\\s*<\\|tool_call_end\\|>",
};

#define THINKS .reasoning_begin = "<think>", .reasoning_end = "</think>"
#define MISTRAL_THINKS .reasoning_begin = "[THINK]", .reasoning_end = "[/THINK]"
#define MISTRAL_REGIONS .regions = {&mistral_think, &think_region, &mistral_list, &mistral}
#define DSML(title, calls, gap)                                                                    \
    {                                                                                              \
        {title,                                                                                    \
         THINKS,                                                                                   \
         .calls_begin = "<｜DSML｜" calls ">\n",                                                   \
         .call = "<｜DSML｜" gap "invoke name=\"$name\">\n$arguments$gap</｜DSML｜" gap "invoke>", \
         .call_separator = "\n",                                                                   \
         .calls_end = "\n</｜DSML｜" calls ">",                                                    \
         .argument = "<｜DSML｜" gap "parameter name=\"$key\" string=\"false\">$value"             \
                     "</｜DSML｜" gap "parameter>",                                                \
         .string_argument = "<｜DSML｜" gap "parameter name=\"$key\" string=\"true\">$value"       \
                            "</｜DSML｜" gap "parameter>",                                         \
         .argument_separator = "\n"},                                                              \
            .sign = "<｜DSML｜" calls ">", .regions = {                                            \
                &think_region,                                                                     \
                &dsml                                                                              \
            }                                                                                      \
    }

static const family families[] = {
    {{"hermes", THINKS, .call_separator = "\n",
      .call = "<tool_call>\n{\"name\": \"$name\", \"arguments\": $arguments}\n</tool_call>"},
     .sign = "<tool_call>{\"name\":\"probe\",\"arguments\":",
     .always_takes_tools = true,
     .regions = {&think_region, &hermes}},
    {{"qwen-xml", THINKS, .call_separator = "\n",
      .call = "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
      .argument = "<parameter=$key>\n$value\n</parameter>\n",
      .string_argument = "<parameter=$key>\n$value\n</parameter>\n"},
     .sign = "<tool_call><function=probe><parameter=x>",
     .regions = {&think_region, &qwen_xml, &hermes}},
    {{"glm", THINKS, .call_separator = "$gap", .call = "<tool_call>$name$gap$arguments</tool_call>",
      .argument = "<arg_key>$key</arg_key>$gap<arg_value>$value</arg_value>$gap",
      .string_argument = "<arg_key>$key</arg_key>$gap<arg_value>$value</arg_value>$gap"},
     .sign = "<tool_call>probe<arg_key>",
     .regions = {&think_region, &glm, &hermes}},
    {{"mistral", MISTRAL_THINKS, .call_separator = "", .call = "[TOOL_CALLS]$name[ARGS]$arguments"},
     .sign = "[TOOL_CALLS]probe",
     .token = "[ARGS]",
     MISTRAL_REGIONS},
    {{"mistral-list", MISTRAL_THINKS, .calls_begin = "[TOOL_CALLS]$gap[", .call_separator = ", ",
      .call = "{\"name\": \"$name\", \"arguments\": $arguments}", .calls_end = "]"},
     .sign = "[TOOL_CALLS][{",
     .token = "[TOOL_CALLS]",
     MISTRAL_REGIONS},
    {{"llama", THINKS, .call_separator = "; ",
      .call = "{\"name\": \"$name\", \"parameters\": $arguments}"},
     .sign = "{\"name\":\"probe\",\"parameters\":{\"x\"",
     .always_takes_tools = true,
     .regions = {&think_region, &llama}},
    {{"harmony", .reasoning_begin = "<|channel|>analysis<|message|>",
      .reasoning_end = "<|end|><|start|>assistant", .content_begin = "<|channel|>final<|message|>",
      .call = "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
      .other_call = " to=functions.$name<|channel|>commentary json<|message|>$arguments"},
     .sign = "to=functions.probe",
     .token = "<|constrain|>",
     .regions = {&harmony_think, &harmony, &harmony_content}},
    {{"gemma4", .reasoning_begin = "<|channel>thought\n", .reasoning_end = "<channel|>",
      .call = "<|tool_call>call:$name{$arguments}<tool_call|>", .call_separator = "",
      .argument = "$key:$value", .argument_separator = ",", .quote = "<|\"|>"},
     .sign = "<|tool_call>call:probe{",
     .token = "<|channel>",
     .regions = {&gemma_think, &gemma}},
    DSML("deepseek-v3.2", "function_calls", ""),
    DSML("deepseek-v4", "tool_calls", ""),
    DSML("deepseek-v4.1", " calls", " "),
    {{"deepseek-v3.1", THINKS, .calls_begin = "<｜tool▁calls▁begin｜>", .call_separator = "",
      .call = "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
      .calls_end = "<｜tool▁calls▁end｜>"},
     .sign = "probe<｜tool▁sep｜>",
     .regions = {&think_region, &deepseek}},
    {{"deepseek-v3", THINKS, .calls_begin = "<｜tool▁calls▁begin｜>", .call_separator = "\n",
      .call = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```"
              "<｜tool▁call▁end｜>",
      .calls_end = "<｜tool▁calls▁end｜>"},
     .sign = "<｜tool▁sep｜>probe",
     .token = "<｜tool▁calls▁begin｜>",
     .regions = {&think_region, &deepseek}},
    {{"lfm", THINKS, .calls_begin = "<|tool_call_start|>[", .call = "$name($arguments)",
      .call_separator = ", ", .calls_end = "]<|tool_call_end|>", .argument = "$key=$value",
      .argument_separator = ", "},
     .sign = "<|tool_call_start|>[probe(",
     .token = "<|tool_call_start|>",
     .regions = {&think_region, &lfm}},
};

const family *family_at(int index) {
    return index < COUNT_OF(families) ? &families[index] : NULL;
}
