"""The `rollserve` command. Each command imports what it needs, so that `--help` is instant."""

import typer

from rollserve.cli.calling import bench, invoke
from rollserve.cli.gpu import gpu_check
from rollserve.cli.serving import WithTgiFlags, check, serve
from rollserve.cli.shipping import delete, deploy, package

app = typer.Typer(
    help="An LLM server for Amazon SageMaker, and a drop-in for DJL Serving (LMI).",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, check, invoke, bench, gpu_check, package, deploy, delete):
    app.command(cls=WithTgiFlags if command in (serve, check) else None)(command)
