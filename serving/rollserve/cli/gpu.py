"""The command that checks a GPU."""

from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from rollserve.cli.common import reporting_errors


def gpu_check(
    stage: Annotated[
        list[str] | None,
        typer.Option(
            help="start, falcon, gemma, int8, long, server, throughput or bandwidth; repeatable. "
            "By default all."
        ),
    ] = None,
    jobs: Annotated[
        int, typer.Option(min=1, help="Untimed stages to run at once. Each takes up to 10 GiB.")
    ] = 1,
    json: Annotated[Path | None, typer.Option(help="Also write the results to this file.")] = None,
    rehearse: Annotated[bool, typer.Option(help="Use tiny models, and a CPU if need be.")] = False,
) -> None:
    """Test and time the native backend on this GPU. It needs no network."""
    from rollserve.gpu_check.run import STAGES, run_stages

    if unknown := set(stage or ()) - STAGES.keys():
        raise typer.BadParameter(f"no stage {min(unknown)}: use {', '.join(STAGES)}")
    results = []
    with reporting_errors(OSError):
        if json:  # which fails now, if it is going to
            json.write_text("[]\n")
        for result in run_stages(stage or list(STAGES), jobs, rehearse):
            results.append(result)
            typer.echo(f"{result.stage}: {result.result} in {result.seconds:g} s")
            for name, value in result.figures.items():
                typer.echo(f"  {name}: {dumps(value)}")
            if result.log:
                typer.echo(result.log)
            if json:
                json.write_text(dumps([r._asdict() for r in results], indent=2) + "\n")
    raise typer.Exit(any(result.result in ("failed", "timed out") for result in results))
