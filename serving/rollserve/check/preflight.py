"""Starts a worker as `serve` would, and turns its report into findings."""

import asyncio
import difflib
from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from rollserve.artifacts.gguf_files import gguf_models_in
from rollserve.artifacts.locate import MARKS_OF_A_MODEL, Deployment
from rollserve.config.entry_point import script_in
from rollserve.config.sources import PROPERTIES_FILE
from rollserve.errors import SettingsError, StartupError
from rollserve.report import Attempt, Report
from rollserve.resources import format_bytes
from rollserve.server.supervisor import Supervisor

Status = Literal["ok", "warning", "error"]


class Finding(Struct):
    """One line of the result."""

    topic: str
    status: Status
    message: str


class Verdict(Struct):
    """The result of `rollserve check`: whether the model will serve, and the findings."""

    ok: bool
    findings: list[Finding]
    info: Report | None = None  # as `/info` would give it


def check(target: str | None, environ: Mapping[str, str], flags: Mapping[str, str]) -> Verdict:
    """Starts the deployment once, stops it again, and returns what was found."""
    try:
        deployment = Deployment.locate(target, environ, flags)
    except StartupError as error:
        topic = "settings" if isinstance(error, SettingsError) else "layout"
        return Verdict(False, [Finding(topic, "error", str(error))])
    findings = [*_layout(deployment), *_settings(deployment)]
    report, failure = asyncio.run(_start(deployment))
    if report:
        findings += _model(report)
    if failure:
        findings.append(Finding(_stage(report), "error", failure))
    elif not (report or deployment.script):
        message = (
            "It warms up without loading a model through rollserve, so nothing was proved. If it "
            "calls djl_python.huggingface.handle, pass the warm-up call on too."
        )
        findings.append(Finding("handler", "warning", message))
    return Verdict(not failure, findings, report)


async def _start(deployment: Deployment) -> tuple[Report | None, str | None]:
    """Starts and stops a supervisor. Returns its report, and the error message if it failed."""
    supervisor, failure = Supervisor(deployment), None
    try:
        await supervisor.start()
    except StartupError as error:
        failure = str(error)
    finally:
        await supervisor.stop()
    return supervisor.report, failure


def _layout(deployment: Deployment) -> Iterator[Finding]:
    folder = deployment.model_dir
    if folder is None:
        return
    names = sorted(path.name for path in folder.iterdir())
    ours = [name for name in (*MARKS_OF_A_MODEL, "requirements.txt") if name in names]
    ours += gguf_models_in(folder)
    yield Finding("layout", "ok", f"{folder.name}/ has {', '.join(ours) or 'no files of ours'}")
    if PROPERTIES_FILE not in names:
        for name in difflib.get_close_matches(PROPERTIES_FILE, names, n=1, cutoff=0.8):
            yield Finding("layout", "warning", f"{name} is not read. Rename it {PROPERTIES_FILE}.")
    script = script_in(folder)
    if script and deployment.script:
        yield Finding("layout", "ok", f"{script.relative_to(folder)} serves it")
    elif script:
        message = f"{script.relative_to(folder)} is not run, as another handler comes first."
        yield Finding("layout", "warning", message)


def _settings(deployment: Deployment) -> Iterator[Finding]:
    configuration = deployment.configuration
    yield from (
        Finding("settings", "ok", line) for line in configuration.describe() or ["Defaults"]
    )
    yield from (Finding("settings", "warning", line) for line in configuration.warnings())


def _model(report: Report) -> Iterator[Finding]:
    if report.parameters:
        count = f"{report.parameters:,} parameters"
        yield Finding("weights", "ok", f"{count} of type {report.family}, in {report.folder}")
    if report.adapter and report.backend:
        how = "merged into it" if "merged" in report.prepared else "applied to it in the batch"
        yield Finding("weights", "ok", f"The adapter in {report.adapter} is {how}")
    if defaults := report.generation_defaults:
        listed = ", ".join(f"{key}={value}" for key, value in defaults.items())
        yield Finding("generation config", "ok", listed)
    if report.tokenizer:
        yield Finding("tokenizer", "ok", report.tokenizer)
    if report.chat_template == "none":
        yield Finding("chat template", "ok", "None, as for a base model: chats are refused")
    elif report.chat_template == "renders":
        yield Finding("chat template", "ok", "It renders a user's message")
        yield _tool_calls(report)
        thoughts = report.reasoning_parser
        yield Finding("thoughts", "ok", f"In {thoughts}'s format" if thoughts else "It has none")
    elif report.chat_template:
        remedy = "Mend chat_template.jinja, or chat_template in tokenizer_config.json."
        yield Finding("chat template", "warning", f"It {report.chat_template}. {remedy}")
    memory = report.memory
    if memory and memory.kv_cache:
        weights, cache, free = map(
            format_bytes, (memory.weights, memory.kv_cache, memory.available)
        )
        needs = f"{weights} of weights and up to {cache} of KV cache"
        yield Finding("memory", "ok", f"{needs}, of {free} free on this machine's {report.device}")
    if report.backend:  # otherwise the failure's own message lists the candidates
        for attempt in report.rungs:
            yield from _attempt(attempt, report)
    yield from (Finding("model", "warning", warning) for warning in report.warnings)


def _attempt(attempt: Attempt, report: Report) -> Iterator[Finding]:
    if attempt.result != "passed":
        status: Status = "ok" if attempt.result == "declined" else "warning"
        yield Finding("backend", status, f"Not {attempt.name}: {attempt.reason}")
        return
    why = "the first that the settings allow to pass its proof"
    yield Finding("backend", "ok", f"{attempt.name}, {why}. Context: {report.max_model_len} tokens")
    for step in attempt.checks:
        if step.error is not None:  # the rest are among the warnings
            yield Finding(
                "proof", "ok", f"{step.detail}: error {step.error:g}, limit {step.tolerance:g}"
            )


def _stage(report: Report | None) -> str:
    """Returns the topic at which start-up failed, from the first field that the report lacks."""
    if report is None or report.backend:
        return "handler"
    if not report.parameters:
        return "weights"
    if not report.tokenizer:
        return "tokenizer"
    if report.memory and report.memory.weights > report.memory.available:
        return "memory"
    return "backend"


def _tool_calls(report: Report) -> Finding:
    if not report.tool_call_parser:
        message = 'Their format is unknown, so tool_choice "auto" is refused'
        return Finding("tool calls", "warning", f"{message}. Set option.tool_call_parser.")
    is_taught = "tools_in_prompt" in report.chat_repairs
    shown = ". The template shows no tools, so rollserve does" if is_taught else ""
    return Finding("tool calls", "ok", f"In {report.tool_call_parser}'s format{shown}")
