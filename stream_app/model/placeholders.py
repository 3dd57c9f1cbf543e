"""What programs print where they have no id. Taken as a unit, one would make many people into one."""

import re

_WORDS = frozenset(
    [
        *("undefined", "null", "none", "nil", "nan", "na", "nat", "true", "false", "nothing", "nullptr"),
        *("infinity", "-infinity", "[object object]", "[object promise]", "[object undefined]", "\\n"),
        *("(null)", "<null>", "[null]", "<nil>", "(nil)", "%!s(<nil>)", "<no value>", "<na>", "#n/a"),
        *("optional(nil)", "optional.none", "optional.empty", "optional.absent()", "system.dbnull"),
        *("anonymous", "anonymoususer", "guest", "unknown", "(unknown)", "n/a", "(none)", "(not set)"),
        *("not set", "missing", "", "-", "?", "[]", "%s", "%d", "%v", "%@", "$posthog_cookieless"),
    ]
)
_PATTERN = re.compile(
    r"""
      [{]?0[0-]{22,}0[}]?                       # the zero UUID, which iOS gives for whoever opts out
    | [\w-]*+(?:[$\#%][{].*|[{][{].*[}])[}]       # ${userId}, {{user_id}}
    | [{](?:[a-z_.]*|\d)[}] | <[a-z_. -]+> | <%.*%> | [$:][a-z_.]*id
    | [a-z]+[-_:](?:undefined|\[object[ ]object\])
    | (?:user|uid|id|customer|visitor|device|session)[-_:](?:null|none|nan|nil)
    """,
    re.VERBOSE,
)
_PADDING = " \t\r\n\0\"'\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"

# Every placeholder ends in one of these, in either case, or in a character that is not printable ASCII.
ENDINGS = frozenset({word[-2:] for word in _WORDS if word} | {"00", "id", *"}>\"' "})


def is_placeholder(text: str) -> bool:
    word = text.strip().strip(_PADDING).lower()
    return word in _WORDS or _PATTERN.fullmatch(word) is not None
