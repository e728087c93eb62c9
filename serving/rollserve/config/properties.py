"""Reads `serving.properties`, as editors really save it."""

import codecs
import re
from pathlib import Path

import javaproperties

from rollserve.errors import StartupError

_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)'|\u201c(.*)\u201d|\u2018(.*)\u2019)\s*(?:#.*)?""")
_INVISIBLE = re.compile("[\ufeff\u200b]")


def read_properties(path: Path) -> dict[str, str]:
    """Java's syntax. Values are untouched, since a user's own keys may mean their spaces."""
    try:
        parsed = javaproperties.loads(_decode(path.read_bytes()))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StartupError(
            f"Cannot read {path}: {error}. Save it as UTF-8, and write a backslash as two."
        ) from None
    return {_INVISIBLE.sub("", key).strip(): value for key, value in parsed.items()}


def tidy(value: str) -> str:
    """Drop what Java would keep and nobody means: outer spaces, quotes, a trailing comment."""
    value = _INVISIBLE.sub("", value).strip()
    if quoted := _QUOTED.fullmatch(value):
        return quoted[quoted.lastindex or 0].strip()
    # A `#` inside a word may belong to a path or a name, but never to a number or a boolean.
    if literal := re.match(r"(\d+|true|false)#", value, re.IGNORECASE):
        return literal[1]
    return re.split(r"(?:^|\s)#", value)[0].strip()


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's `>`
        return data.decode("utf-16")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("iso-8859-1")  # what Java assumes
