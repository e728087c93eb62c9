"""The command that replays captured traffic."""

from typing import Annotated

import typer

from rollserve.cli.common import Region, calling_aws


def replay(
    captures: Annotated[
        list[str],
        typer.Argument(
            metavar="CAPTURE...", help="Data capture files, folders, or s3:// objects or prefixes."
        ),
    ],
    target: Annotated[
        str,
        typer.Option(
            metavar="URL | ENDPOINT", help="A rollserve's URL, or the name of a SageMaker endpoint."
        ),
    ],
    limit: Annotated[int | None, typer.Option(min=1, help="Send at most this many.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Requests at once.")] = 4,
    ignore: Annotated[
        list[str] | None, typer.Option(help="A cause or a field that may differ; repeatable.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="How far scores and embeddings may move.")
    ] = 0.02,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    target_model: Annotated[str | None, typer.Option(help="Of a multi-model endpoint.")] = None,
    component: Annotated[str | None, typer.Option(help="An inference component's name.")] = None,
    region: Region = None,
) -> None:
    """Send an endpoint's captured requests again, and report how the replies differ.

    Exits with 1 if any differs, or if none could be compared.
    """
    from json import dumps

    from rollserve.api_formats import encodable
    from rollserve.replay import printing, run
    from rollserve.replay.capture import find_files, read_events
    from rollserve.replay.report import Report
    from rollserve.replay.target import Target

    routing = {"TargetModel": target_model, "InferenceComponentName": component}
    report = Report(ignore or (), tolerance)
    with calling_aws():
        files, report.other_files = find_files(captures, region)
        server = Target(target, region, concurrency, **routing)
        run.replay(read_events(files), server.send, report, concurrency, limit)
    summary = report.summary()
    typer.echo(dumps(summary, indent=2) if json else encodable("\n".join(printing.lines(summary))))
    raise typer.Exit(0 if summary["clean"] else 1)
