"""The `rollserve` command. Each command imports what it needs, so that `--help` is instant."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from rollserve.errors import StartupError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Target = Annotated[
    str | None,
    typer.Argument(
        metavar="[FOLDER | HUB_ID]",
        help="A model folder, or a model on the Hugging Face Hub. "
        "By default /opt/ml/model, the current folder, or HF_MODEL_ID.",
        show_default=False,
    ),
]
NoKernels = Annotated[
    bool,
    typer.Option(
        "--disable-custom-kernels",
        help="Use plain torch ops. The proof does that by itself where ours go wrong.",
    ),
]


@app.callback()
def main() -> None:
    """An LLM server for Amazon SageMaker, and a drop-in for DJL Serving (LMI)."""


@app.command()
def serve(
    target: Target = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8080,
    disable_custom_kernels: NoKernels = False,
) -> None:
    """Serve a model."""
    from rollserve.config.locate import Deployment
    from rollserve.logs import configure_logging
    from rollserve.server.run import run

    configure_logging()
    with _explaining(StartupError):
        deployment = Deployment.locate(target, os.environ, _flags(disable_custom_kernels))
        deployment.configuration.log()
        run(deployment, host, port)


@app.command()
def check(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[FOLDER | ARCHIVE | HUB_ID]",
            help="What `serve` takes, or a model.tar.gz.",
            show_default=False,
        ),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, and not a table.")] = False,
    disable_custom_kernels: NoKernels = False,
) -> None:
    """Load and prove a model without serving it. Exits with 1 if serving would fail."""
    import msgspec

    from rollserve.check import preflight
    from rollserve.check.table import print_verdict
    from rollserve.logs import configure_logging

    configure_logging()
    verdict = preflight.check(target, os.environ, _flags(disable_custom_kernels))
    if json:
        typer.echo(msgspec.json.format(msgspec.json.encode(verdict)))
    else:
        print_verdict(verdict)
    raise typer.Exit(0 if verdict.ok else 1)


@app.command()
def bench(
    url: Annotated[str, typer.Argument(help="Any server that has OpenAI's /v1/completions.")],
    workload: Annotated[
        list[str] | None,
        typer.Option(help="single, crowd, prefill or prefix; repeat it for more. By default all."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="For servers that insist on a name.")] = None,
    json: Annotated[Path | None, typer.Option(help="Also write the figures to this file.")] = None,
) -> None:
    """Measure a running server's throughput and latency."""
    from rollserve.bench.client import BenchError, measure
    from rollserve.bench.report import print_table, write_json
    from rollserve.bench.workloads import WORKLOADS

    if unknown := set(workload or ()) - WORKLOADS.keys():
        raise typer.BadParameter(f"no workload {min(unknown)}: use {', '.join(WORKLOADS)}")
    results = []
    with _explaining(BenchError, OSError):
        try:
            for name in workload or WORKLOADS:
                typer.echo(f"Running {name}...", err=True)
                results.append(measure(url, WORKLOADS[name], model))
        finally:  # one workload's failure does not lose the others' figures
            if results:
                print_table(results)
            if results and json:
                write_json(results, json)


def _flags(disable_custom_kernels: bool) -> dict[str, str]:
    return {"disable_custom_kernels": "true"} if disable_custom_kernels else {}


@contextmanager
def _explaining(*expected: type[Exception]) -> Iterator[None]:
    try:
        yield
    except expected as error:
        typer.secho(f"Error: {error}", fg="red", err=True)
        raise typer.Exit(1) from None
