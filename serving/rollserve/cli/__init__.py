"""The `rollserve` command. Each command imports what it needs, so that `--help` is instant."""

import json
import os

import typer

from rollserve.cli.calling import bench, invoke
from rollserve.cli.gpu import gpu_check
from rollserve.cli.replaying import replay
from rollserve.cli.serving import WithTgiFlags, check, serve
from rollserve.cli.shipping import delete, deploy, package
from rollserve.cli.watching import logs, status
from rollserve.config import VARIABLES

app = typer.Typer(
    help="An LLM server for Amazon SageMaker, and a drop-in for DJL Serving (LMI).",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_FOR_A_SERVER = (serve, check, invoke, bench, replay, gpu_check)
for command in (*_FOR_A_SERVER, package, deploy, status, logs, delete):
    app.command(cls=WithTgiFlags if command in (serve, check) else None)(command)


@app.callback()
def _expand_variables() -> None:
    """Sets the variables that ROLLSERVE_VARIABLES holds, before any command reads its options.

    A CloudFormation template cannot take a map as a parameter, so it passes one as JSON.
    """
    try:
        variables = json.loads(os.environ.pop(VARIABLES, "") or "{}")
        for name, value in variables.items():
            os.environ.setdefault(name, value if isinstance(value, str) else json.dumps(value))
    except (AttributeError, OSError, ValueError):
        example = '{"OPTION_MAX_MODEL_LEN": "4096"}'
        raise typer.BadParameter(f"{VARIABLES} should be a JSON object such as {example}") from None
