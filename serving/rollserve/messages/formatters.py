"""The decorators by which a `model.py` hands its formatters to the built-in handler."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal
from uuid import uuid4

Formatter = Callable[..., Any]


@dataclass
class Formatters:
    """The input formatter and the output formatter of a model or an adapter."""

    input: Formatter | None = None
    output: Formatter | None = None

    def __bool__(self) -> bool:
        return bool(self.input or self.output)

    def over(self, others: "Formatters") -> "Formatters":
        """Returns these formatters, falling back to `others` for a kind that is missing."""
        return Formatters(self.input or others.input, self.output or others.output)

    def on(self, route: str) -> "Formatters":
        """Returns the formatters that apply on this route."""

        def kept(function: Formatter | None) -> Formatter | None:
            routes = getattr(function, "formatted_routes", None)
            return function if not routes or route in routes else None

        return Formatters(kept(self.input), kept(self.output))


# The base model's formatters. A handler copies them when it is initialized.
decorated = Formatters()
model_handlers: dict[Literal["init", "prediction"], Formatter] = {}  # for a predictive model
_adapters_had_any = False


def input_formatter(function: Formatter | None = None, *, routes: Collection[str] = ()) -> Any:
    """Registers a function as the input formatter, for all routes or only for `routes`."""
    return _decorate("input", function, routes)


def output_formatter(function: Formatter | None = None, *, routes: Collection[str] = ()) -> Any:
    """Registers a function as the output formatter, for all routes or only for `routes`."""
    return _decorate("output", function, routes)


def init_handler(function: Formatter) -> Formatter:
    """Registers the function that returns a predictive model, given the model folder."""
    model_handlers["init"] = function
    return function


def prediction_handler(function: Formatter) -> Formatter:
    """Registers the function that is given the features and that model, and predicts."""
    model_handlers["prediction"] = function
    return function


def _decorate(
    kind: Literal["input", "output"], function: Formatter | None, routes: Collection[str]
) -> Any:
    if not all(route.startswith("/") for route in routes):
        raise ValueError(f"routes should be a list of paths, such as ['/invocations']: {routes!r}")

    def mark(function: Formatter) -> Formatter:
        marks = {f"is_{kind}_formatter": True, "formatted_routes": frozenset(routes)}
        # A bound method takes no attributes, but exposes those of its function.
        vars(getattr(function, "__func__", function)).update(marks)
        setattr(decorated, kind, function)
        return function

    return mark(function) if function else mark


def are_in_use() -> bool:
    """Whether any request may run a formatter, including that of an adapter since removed."""
    return bool(decorated) or _adapters_had_any


def found_in(module: ModuleType) -> Formatters:
    """Returns the formatters that a module defines or imports.

    Of several of one kind it takes the first by name, as LMI does.
    """
    members = [member for _, member in sorted(vars(module).items()) if callable(member)]

    def first(kind: str) -> Formatter | None:
        return next((m for m in members if getattr(m, f"is_{kind}_formatter", None) is True), None)

    return Formatters(first("input"), first("output"))


def run_adapters_file(path: Path) -> ModuleType:
    """Runs an adapter's model.py afresh, and leaves the base model's formatters as they were."""
    global _adapters_had_any
    before = (decorated.input, decorated.output)
    module = ModuleType(f"adapter_{uuid4().hex}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses look it up
    try:
        # Not by import, whose cached bytecode can outlive an edit within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        decorated.input, decorated.output = before
        del sys.modules[module.__name__]
    if found_in(module):
        _adapters_had_any = True
    return module
