"""wtv's logger, and the spelling of options in all that it tells a user.

Messages in the source name options as `--flags`. A Python caller reads them as keywords instead.
"""

import logging
import os
import re

# The command line sets this variable, and its worker processes inherit it.
FLAGS_VARIABLE = "WTV_COMMAND_LINE"
# `wtv.keywords` fills these. Any other flag, such as a server's, is left as it is.
KEYWORDS: set[str] = set()
SWITCHES: set[str] = set()
CHOICES: set[str] = {"all", "final"}

_COMMAND_OR_FLAG = re.compile(
    r"`[^`]*`|(?<![^\s(])(?:--(?P<flag>[a-z]+(?:-[a-z]+)*)|-(?P<letter>k))(?![\w-])"
    r"(?: (?!-)(?P<value>'[^']*'|[A-Z]+ [A-Z]+\b|[^\s,;:()`]*[\w=]))?"
)
_REPEATED = re.compile(r"`(\w+)=[^`]*`(?: `\1=[^`]*`)+")


def for_caller(message: str) -> str:
    """The message as it is on the command line, and with keywords for its flags in Python."""
    if os.environ.get(FLAGS_VARIABLE):
        return message
    return _REPEATED.sub(_as_list, _COMMAND_OR_FLAG.sub(_as_keyword, message))


def _as_keyword(found: re.Match[str]) -> str:
    keyword, value = (found["flag"] or found["letter"] or "").replace("-", "_"), found["value"]
    if keyword not in KEYWORDS:
        return found[0]
    rest = f" {value}" if value else ""
    if keyword in SWITCHES:
        return f"`{keyword}=True`{rest}"
    if value and re.fullmatch(r"[\d.]+|[A-Z]+(\.\w+)?|'.*'", value):
        return f"`{keyword}={value}`"
    if value and " " in value:
        return f"`{keyword}=({value.replace(' ', ', ')})`"
    if value and (value in CHOICES or "=" in value):
        return f'`{keyword}="{value}"`'
    return f"`{keyword}`{rest}"


def _as_list(found: re.Match[str]) -> str:
    values = re.findall(rf"`{found[1]}=([^`]*)`", found[0])
    return f"`{found[1]}=[{', '.join(values)}]`"


def _respell(record: logging.LogRecord) -> bool:
    record.msg, record.args = for_caller(record.getMessage()), None
    return True


log = logging.getLogger("wtv")
log.addFilter(_respell)
