"""A server with the built-in handler, and the faults that `saboteur/sitecustomize.py` plants."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.server import Server, model_folder


def chatty_folder(model, folder, properties=""):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    return model_folder(folder, properties)


def sabotaged(folder, *arguments, **env):
    if os.getenv("ON_VLLM"):
        return Server(folder, *arguments, env={"SABOTAGE": "1", **env})
    saboteur = str(Path(__file__).with_name("saboteur"))
    return Server(folder, *arguments, env={"PYTHONPATH": saboteur, **env})


def comparable(body):
    """A reply's records without its id, time and cache hits, and with each choice's together."""
    text = re.sub(r'"(item_)?id":"[\w-]+"|"(created\w*|\w*(cached|input)_tokens)":\d+', "", body)
    lines = sorted(text.splitlines(), key=lambda line: re.findall(r'"index": ?(\d+)', line)[:1])
    return list(map(_Rounded, lines)) if os.getenv("ON_VLLM") else lines


class _Rounded(str):
    """A record whose log-probabilities may differ a little, as vLLM's do from batch to batch."""

    def __ne__(self, other):
        return not self == other

    def __eq__(self, other):
        ours, theirs = (re.split(r"(-\d\.\d+e-\d+|-?\d+\.\d+)", line) for line in (self, other))
        numbers = pytest.approx(list(map(float, theirs[1::2])), abs=1e-3)
        return ours[::2] == theirs[::2] and list(map(float, ours[1::2])) == numbers
