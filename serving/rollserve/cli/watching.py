"""The commands that show what an endpoint is doing."""

from json import dumps
from typing import Annotated

import typer

from rollserve.cli.common import Region, calling_aws

_Name = Annotated[str, typer.Argument(help="The name of a SageMaker endpoint.")]


def status(
    name: _Name,
    json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
    region: Region = None,
) -> None:
    """Show an endpoint's state, instances, image, model, components and any pending update."""
    from rollserve.sagemaker.resources import Resources
    from rollserve.sagemaker.status import describe, endpoint_status

    with calling_aws():
        found = endpoint_status(Resources(region), name)
    typer.echo(dumps(found, indent=2) if json else "\n".join(describe(found)))


def logs(
    name: _Name,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines, until Ctrl-C.")
    ] = False,
    since: Annotated[
        str, typer.Option(help="An age such as 15m, 2h or 7d, or an ISO 8601 time.")
    ] = "1h",
    component: Annotated[str | None, typer.Option(help="An inference component's name.")] = None,
    region: Region = None,
) -> None:
    """Print an endpoint's log from CloudWatch, from all of its instances."""
    from rollserve.sagemaker.cloudwatch import log_lines, parse_since
    from rollserve.sagemaker.resources import Resources

    with calling_aws():
        start = parse_since(since)
        for line in log_lines(Resources(region), name, component, start, follow=follow):
            typer.echo(line)
