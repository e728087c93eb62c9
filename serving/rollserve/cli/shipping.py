"""The commands that package a model, deploy or update it on SageMaker, and delete it."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollserve.cli.common import Region, calling_aws, reporting_errors

if TYPE_CHECKING:
    from rollserve.sagemaker.plan import Plan


def package(
    folder: Annotated[Path, typer.Argument(help="A model folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False)] = Path("model.tar.gz"),
) -> None:
    """Check a folder's settings, and pack it as SageMaker expects."""
    from rollserve.sagemaker.package import package

    with reporting_errors(OSError):
        package(folder, output)
    typer.echo(output)


def deploy(
    name: Annotated[str, typer.Option(help="The endpoint to create, or to update.")],
    model: Annotated[
        str | None,
        typer.Argument(help="A folder, a model.tar.gz, an s3:// prefix or archive, or a Hub id."),
    ] = None,
    image: Annotated[str | None, typer.Option(help="rollserve's image, in ECR.")] = None,
    role: Annotated[str | None, typer.Option(help="The ARN of the execution role.")] = None,
    instance_type: Annotated[
        str | None, typer.Option(help="Such as ml.c6i.2xlarge or ml.g5.2xlarge.")
    ] = None,
    instances: Annotated[int | None, typer.Option(min=1, help="1 for a new endpoint.")] = None,
    bucket: Annotated[str | None, typer.Option(help="Where to upload a folder or archive.")] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="For the container. A bare KEY takes yours. Repeat it for more.",
        ),
    ] = None,
    unset: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Drop an inherited variable.")
    ] = None,
    startup_timeout: Annotated[
        int | None,
        typer.Option(min=60, max=3600, help="Seconds to download, and again to load: 1200."),
    ] = None,
    async_output: Annotated[
        str | None, typer.Option(metavar="S3_URI", help="Make it asynchronous, with replies there.")
    ] = None,
    multi_model: Annotated[
        bool, typer.Option("--multi-model", help="MODEL is an s3:// prefix of archives.")
    ] = False,
    subnet: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Of your VPC. Repeat it for more.")
    ] = None,
    security_group: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Of your VPC. Repeat it for more.")
    ] = None,
    kms_key: Annotated[
        str | None, typer.Option(help="Encrypts the volume, the upload and asynchronous replies.")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Repeat it for more.")
    ] = None,
    volume_size: Annotated[
        int | None, typer.Option(metavar="GB", min=1, max=512, help="Of each instance's disk.")
    ] = None,
    component: Annotated[
        str | None, typer.Option(help="Deploy the model as an inference component of this name.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="For each copy of the component: 1, if it has any.")
    ] = None,
    cpus: Annotated[
        float | None, typer.Option(min=0.25, help="Cores for each copy of the component.")
    ] = None,
    memory: Annotated[
        int | None, typer.Option(metavar="MB", min=128, help="For each copy of the component.")
    ] = None,
    copies: Annotated[int | None, typer.Option(min=1, help="1 for a new component.")] = None,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Update an endpoint that rollserve did not make.")
    ] = False,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Do not check first that the model fits.")
    ] = False,
    region: Region = None,
) -> None:
    """Create a SageMaker endpoint, or update one without downtime. A failure is rolled back.

    A new endpoint needs MODEL, --image, --role and --instance-type.

    An update inherits whatever you leave out.
    """
    from rollserve.sagemaker.endpoints import Rollout
    from rollserve.sagemaker.options import Options
    from rollserve.sagemaker.resources import Resources

    with calling_aws():
        options = Options(
            name=name,
            model=model,
            image=image,
            role=role,
            instance_type=instance_type,
            instances=instances,
            environment=dict(map(_variable, env or ())),
            unset=unset or [],
            startup_timeout=startup_timeout,
            bucket=bucket,
            async_output=async_output,
            multi_model=multi_model,
            subnets=subnet or [],
            security_groups=security_group or [],
            kms_key=kms_key,
            tags=dict(map(_tag, tag or ())),
            volume_size=volume_size,
            component=component,
            gpus=gpus,
            cpus=cpus,
            memory=memory,
            copies=copies,
            take_over=take_over,
        )
        resources = Resources(region)
        rollout = Rollout(resources, options)
        if not no_check:
            _check_fit(rollout.plan, resources.region)
        rollout.run()
    typer.echo(name)


def delete(
    name: Annotated[str, typer.Argument(help="The --name that `deploy` was given.")],
    component: Annotated[
        str | None, typer.Option(help="Delete only this inference component.")
    ] = None,
    region: Region = None,
) -> None:
    """Delete what `deploy` made: the endpoint, its components, config, models and uploads."""
    from rollserve.sagemaker.deletion import delete_component, delete_endpoint
    from rollserve.sagemaker.resources import Resources

    with calling_aws():
        if component is None:
            delete_endpoint(Resources(region), name)
        else:
            delete_component(Resources(region), name, component)


def _check_fit(plan: "Plan", region: str) -> None:
    """Raises ToolError if the model certainly does not fit the instance, or a component's share."""
    from rollserve.fit import require_fit

    if plan.multi_model or not plan.source:
        return
    share = plan.specification.get("ComputeResourceRequirements", {})
    gpus, megabytes = (
        share.get(key) for key in ("NumberOfAcceleratorDevicesRequired", "MinMemoryRequiredInMb")
    )
    require_fit(
        plan.source,
        plan.instance_type,
        plan.environment,
        gpus=gpus and int(gpus),
        cpus=share.get("NumberOfCpuCoresRequired"),
        memory_bytes=megabytes and megabytes * 2**20,
        volume_gb=plan.variant.get("VolumeSizeInGB"),
        region=region,
    )


def _tag(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise typer.BadParameter(f"--tag {text}: give KEY=VALUE")
    return key, value


def _variable(text: str) -> tuple[str, str]:
    """Parses an `--env` value: `KEY=VALUE`, or a bare `KEY` to copy from this environment."""
    key, equals, value = text.partition("=")
    if not key.isidentifier() or not (equals or key in os.environ):
        name = re.split(r"\W", key)[0]  # what follows may be a secret
        raise typer.BadParameter(
            f"--env {name}: give KEY=VALUE, or the name of a variable that is set"
        )
    return key, value if equals else os.environ[key]
