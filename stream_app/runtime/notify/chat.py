"""Text that a chat shows as it is, whatever names are in it."""

import html
import re

ZERO_WIDTH_SPACE = "\u200b"
# Inside a mention, a channel, a URL or a bare domain, of which chats make links unasked.
_LINKING = re.compile(r"(?<=[@#])(?=\w)|(?<=:)(?=[^\s\d])|(?<=\w\.)(?=[^\W\d])")


def inert(text: str) -> str:
    return html.escape(_LINKING.sub(ZERO_WIDTH_SPACE, text), quote=False)
