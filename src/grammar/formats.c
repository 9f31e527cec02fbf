#include "grammar/formats.h"

#include <string.h>

#include "base/util.h"

#define HEX "[0-9a-fA-F]"
#define YEAR "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
#define FOURS "(0[48]|[2468][048]|[13579][26])"
#define DAY "(0[1-9]|1[0-9]|2[0-8])"
#define DATE                                                                             \
    "(" YEAR "-((0[1-9]|1[0-2])-" DAY "|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|(" \
    "[0-9]{2}" FOURS "|" FOURS "00)-02-29)"
#define CLOCK "([01][0-9]|2[0-3]):[0-5][0-9]"
#define TIME CLOCK ":[0-5][0-9](\\.[0-9]{1,9})?(Z|[+-]" CLOCK ")"
#define COUNT "[0-9]{1,6}"
#define SECONDS COUNT "S"
#define MINUTES COUNT "M(" SECONDS ")?"
#define HOURS "T(" COUNT "H(" MINUTES ")?|" MINUTES "|" SECONDS ")"
#define MONTHS COUNT "M(" COUNT "D)?"
#define DURATION \
    "P((" COUNT "D|" MONTHS "|" COUNT "Y(" MONTHS ")?)(" HOURS ")?|" HOURS "|" COUNT "W)"

#define OCTET "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(most) "(" GROUP "(:" GROUP "){0," #most "})?"
#define ELIDED(before, after) "|(" GROUP ":){" #before "}:" GROUPS(after)
#define IPV6                                                                                     \
    "((" GROUP ":){7}" GROUP "|::" GROUPS(6) ELIDED(1, 5) ELIDED(2, 4) ELIDED(3, 3) ELIDED(4, 2) \
        ELIDED(5, 1) ELIDED(6, 0) "|(" GROUP ":){7}:)"
/* Two hyphens in a row would begin an encoded label. */
#define LABEL "[a-zA-Z0-9](-?[a-zA-Z0-9])*"
#define HOST "(" LABEL "\\.)*[a-zA-Z](-?[a-zA-Z0-9])*"
/* A label has at most 63 characters, and a name 253. */
#define HOSTNAME "(?=[^.]{1,63}(\\.[^.]{1,63}){0,2}$|[^.]{1,30}(\\.[^.]{1,30}){0,7}$)" HOST
#define ATOM "[a-zA-Z0-9_%+-]+"
#define EMAIL ATOM "(\\." ATOM ")*@(" LABEL "\\.)+[a-zA-Z]{2,24}"

#define PATH_CHAR "([a-zA-Z0-9._~!$&'()*+,;=:@-]|%" HEX "{2})"
#define PATH "(/" PATH_CHAR "*)*"
#define QUERY "(\\?(" PATH_CHAR "|[/?])*)?(#(" PATH_CHAR "|[/?])*)?"
#define PORT "(:([1-5][0-9]{4}|[1-9][0-9]{0,3}))?"
#define URL "[a-z][a-z0-9+.-]{0,15}://(" HOST "|" IPV4 ")" PORT PATH QUERY
#define URI "(" URL "|(urn|mailto|tel|data):" PATH_CHAR "+" PATH QUERY "|file://(/" PATH_CHAR "*)+)"
#define REFERENCE "(" URI "|[a-zA-Z0-9._~-]*(/" PATH_CHAR "+)*/?" QUERY ")"
#define POINTER "(/([^/~]|~[01])*)*"
#define UUID(version, variant) \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define SEXTET "[A-Za-z0-9+/]"
#define BASE64 "(" SEXTET "{4})*(" SEXTET "{2}==|" SEXTET "{3}=)?"
#define TEMPLATE "([a-zA-Z0-9._~:/?#&=@+,;-]|\\{[+#./;?&]?\\w+(,\\w+)*\\})*"
/* Groups do not nest, so that their brackets can be matched. */
#define REGEX_CLASS "\\[\\^?(a-z|A-Z|0-9|\\\\[dws.-]|[\\w .,:@/+])+-?\\]"
#define REGEX_ATOM "([\\w .,:@/=-]|\\\\[dwsDWS.+*?()$^|/\\\\]|" REGEX_CLASS ")"
#define QUANTIFIED(atom) atom "([*+?]|\\{[0-9]{1,2},?\\}|\\{[01],[1-9][0-9]?\\})?"
#define REGEX_GROUP "\\((" QUANTIFIED(REGEX_ATOM) "|\\|)*\\)"
#define REGEX "([$^|]|" QUANTIFIED("(" REGEX_ATOM "|" REGEX_GROUP ")") ")*"

const char *format_pattern(const char *name) {
    static const struct {
        const char *name, *pattern;
    } formats[] = {
        {"date", "^" DATE "$"},
        {"time", "^" TIME "$"},
        {"date-time", "^" DATE "T" TIME "$"},
        {"duration", "^" DURATION "$"},
        {"email", "^" EMAIL "$"},
        {"idn-email", "^" EMAIL "$"},
        {"hostname", "^" HOSTNAME "$"},
        {"idn-hostname", "^" HOSTNAME "$"},
        {"ipv4", "^" IPV4 "$"},
        {"ipv6", "^" IPV6 "$"},
        {"ipvanyaddress", "^(" IPV4 "|" IPV6 ")$"},
        {"uri", "^" URI "$"},
        {"iri", "^" URI "$"},
        {"url", "^" URL "$"},
        {"uri-reference", "^" REFERENCE "$"},
        {"iri-reference", "^" REFERENCE "$"},
        {"json-pointer", "^" POINTER "$"},
        {"uuid", "^" UUID(HEX, HEX) "$"},
        {"uuid4", "^" UUID("4", "[89abAB]") "$"},
        {"byte", "^" BASE64 "$"},
        {"base64", "^" BASE64 "$"},
        {"relative-json-pointer", "^(0|[1-9]{1,3})(#|" POINTER ")$"},
        {"uri-template", "^" TEMPLATE "$"},
        {"regex", "^" REGEX "$"},
    };
    for (int i = 0; i < COUNT_OF(formats); i++) {
        if (strcmp(name, formats[i].name) == 0) {
            return formats[i].pattern;
        }
    }
    return NULL;
}
