"""The decorators by which a `model.py` hands its formatters to the built-in handler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


@dataclass
class Formatters:
    input: Callable[..., Any] | None = None
    output: Callable[..., Any] | None = None


# Those decorated last. A handler takes its copy when it is initialized.
decorated = Formatters()


def input_formatter(function: F) -> F:
    decorated.input = function
    return function


def output_formatter(function: F) -> F:
    decorated.output = function
    return function
