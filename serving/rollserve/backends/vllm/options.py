"""Parses the `option.` keys that are vLLM's engine arguments, as its command line would."""

import argparse
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from vllm import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from rollserve.config.vllm import NOT_PASSED_ON
from rollserve.config.vllm_container import words
from rollserve.errors import SettingsError

NAMES = frozenset(field.name for field in dataclasses.fields(EngineArgs)) - set(NOT_PASSED_ON)
# These read files that are never fetched. The same weights are there in transformers' layout.
_OTHER_LAYOUTS = {("load_format", "mistral"), ("load_format", "sagemaker_fast_model_loader")}


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        message = re.sub(
            r"argument --([\w-]+)", lambda m: f"option.{m[1].replace('-', '_')}", message
        )
        raise SettingsError(f"vLLM does not accept {message}.")


def engine_options(properties: Mapping[str, str]) -> dict[str, str]:
    """Returns the properties that are engine arguments, or parts of them such as `a_config.b`."""
    return {
        key: text
        for key, text in properties.items()
        if key.partition(".")[0] in NAMES and (key, text.lower()) not in _OTHER_LAYOUTS
    }


def parse_options(options: Mapping[str, str]) -> dict[str, Any]:
    """Returns the engine arguments that these options give, each with its proper type."""
    if not options:  # building the parser takes seconds
        return {}
    parser = EngineArgs.add_cli_args(_Parser())
    actions = {action.dest: action for action in parser._actions}
    line = [word for key, text in options.items() for word in _words(key, text, actions.get(key))]
    parsed = vars(parser.parse_args(line))
    return {name: parsed[name] for name in {key.partition(".")[0] for key in options} & set(parsed)}


def _words(key: str, text: str, action: argparse.Action | None) -> list[str]:
    """Returns one option as words of a command line."""
    name, dot, part = key.partition(".")
    flag = f"--{name.replace('_', '-')}{dot}{part}"
    if action and action.nargs == 0:
        if text.lower() not in ("true", "false"):
            raise SettingsError(f"option.{key}={text!r} is not allowed: use true or false.")
        negations = [each for each in action.option_strings if each.startswith("--no-")]
        return [flag] if text.lower() == "true" else negations[:1]
    if action and action.nargs in ("+", "*"):
        return [flag, *_items(key, text)]
    return [flag, text]


def _items(key: str, text: str) -> list[str]:
    """Splits a list, which is JSON or has commas or spaces between its items."""
    if not text.startswith(("[", "{")):
        return re.findall(r"[^,\s]+", text)
    try:
        return words(text)
    except ValueError as error:
        raise SettingsError(f"option.{key} is not a JSON list: {error}.") from None
