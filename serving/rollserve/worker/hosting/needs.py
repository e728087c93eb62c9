"""Refuses, before `/ping` passes, code that uses a part of vLLM's server which is not here."""

import ast
import os
from importlib.util import find_spec
from pathlib import Path

from rollserve.config import hosting_standards
from rollserve.config.entry_point import names_in, parse
from rollserve.errors import StartupError
from rollserve.worker.hosting.engine_client import EngineClient

_MEMBERS = sorted({name for name in vars(EngineClient) if name[0] != "_"} | {"tokenizer"})


def require_what_the_code_uses(model_dir: Path) -> None:
    for path in hosting_standards.files_of(model_dir, os.environ):
        if "vllm" in names_in(path) and not find_spec("vllm"):
            raise StartupError(
                f"{path.name} uses vLLM's own classes, so it needs the vLLM backend. Use the CUDA "
                "image, or pip install 'rollserve[vllm]'."
            )
        if missing := _missing_in(list(ast.walk(parse(path)))):
            raise StartupError(
                f"{path.name} uses {', '.join(missing)} of vLLM's server. There is only "
                f"app.state.engine_client, with {', '.join(_MEMBERS)}. For a chat, have an input "
                "formatter change the request, and let the built-in handler answer it."
            )


def _missing_in(nodes: list[ast.AST]) -> list[str]:
    """Returns the members of `app.state` and of the engine client that code reads and we lack."""
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    clients = {
        ast.unparse(target)
        for node in nodes
        if isinstance(node, ast.Assign) and _is_named(node.value, "engine_client")
        for target in node.targets
    }
    of_state = [node for node in attributes if ast.unparse(node.value).endswith("app.state")]
    own = {node.attr for node in of_state if isinstance(node.ctx, ast.Store)}
    missing = {f"app.state.{n.attr}" for n in of_state if n.attr not in {"engine_client", *own}}
    for node in attributes:
        is_of_client = _is_named(node.value, "engine_client") or ast.unparse(node.value) in clients
        if is_of_client and node.attr not in _MEMBERS:
            missing.add(f"engine_client.{node.attr}")
    return sorted(missing)


def _is_named(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == name
