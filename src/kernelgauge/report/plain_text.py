"""Users' text, made safe to show in a terminal."""

import re

from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(words: str, style: str = "") -> Text:
    """Users' text as text: neither markup nor terminal control codes take effect."""
    return Text(printable(words), style=style)


def printable(words: str) -> str:
    return _CONTROLS.sub("?", words)
