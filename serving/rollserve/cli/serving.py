"""The commands that load a model."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from rollserve.cli.common import reporting_errors
from rollserve.config import API_KEY, VARIABLES, tgi, vllm_container
from rollserve.logs import JSON_LOGS

logger = logging.getLogger(__name__)

_NAMESPACE = "ROLLSERVE_CLOUDWATCH_NAMESPACE"
_SAGEMAKER_MODEL_ROOT = Path("/opt/ml/models")

Target = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        help="A folder, a model.tar.gz or a .gguf, here or on S3; or a Hub id, or REPO:QUANT. "
        "By default /opt/ml/model, the current folder, or HF_MODEL_ID.",
        show_default=False,
    ),
]
ModelId = Annotated[str | None, typer.Option(help="Where the weights are: option.model_id.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]
Dtype = Annotated[str | None, typer.Option(help="fp32, fp16 or bf16.")]
Quantize = Annotated[str | None, typer.Option(help="int8 or int4.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own code.")]
NoKernels = Annotated[
    bool,
    typer.Option(
        "--disable-custom-kernels",
        help="Use plain torch ops. The proof does that by itself where ours go wrong.",
    ),
]


class WithTgiFlags(TyperCommand):
    """A command that also accepts the flags of TGI's launcher.

    They are parsed apart from ours, because dozens of them would crowd `--help`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["tgi"], others = tgi.take_flags(args)
        return super().parse_args(ctx, others)


def serve(
    context: typer.Context,
    target: Target = None,
    host: Annotated[
        str, typer.Option("--host", "--hostname", help="0.0.0.0 opens it to the network.")
    ] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(
            "--port",
            "-p",
            min=0,
            max=65535,
            envvar=["SAGEMAKER_BIND_TO_PORT", vllm_container.PORT, "PORT"],
            help="0 takes any free one.",
        ),
    ] = 8080,
    also_port: Annotated[int | None, typer.Option(hidden=True)] = None,  # skipped if it is in use
    model_root: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="Let POST /models and POST /adapters load from this folder.",
        ),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            help="Callers must send it. Other users can see a flag: prefer ROLLSERVE_API_KEY."
        ),
    ] = None,
    json_logs: Annotated[
        bool,
        typer.Option(
            "--json-logs", "--json-output", envvar=[JSON_LOGS, "JSON_OUTPUT"], help="Log in JSON."
        ),
    ] = False,
    cloudwatch_namespace: Annotated[
        str | None,
        typer.Option(
            envvar=_NAMESPACE,
            help="Write metrics for this namespace into the log, in CloudWatch's embedded format.",
        ),
    ] = None,
    model_id: ModelId = None,
    revision: Revision = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    trust_remote_code: Trust = False,
    disable_custom_kernels: NoKernels = False,
) -> None:
    """Serve a model, or many."""
    os.environ[JSON_LOGS] = str(json_logs)
    if api_key is not None:
        os.environ[API_KEY] = api_key  # logging reads it from there, to redact it
    from rollserve.server.output_relay import relaying_output

    with relaying_output(), reporting_errors(sigterm_status=0):
        from rollserve.artifacts.locate import Deployment
        from rollserve.config.placement import Placement
        from rollserve.server.api_key import find_api_key
        from rollserve.server.follower import supervise_follower
        from rollserve.server.run import Options, run

        known = (API_KEY, JSON_LOGS, VARIABLES, _NAMESPACE)
        for name in sorted(name for name in os.environ if name.startswith("ROLLSERVE_")):
            if name not in known:
                remedy = f"There are {', '.join(known)}; and each setting is OPTION_<KEY>"
                logger.warning("%s has no effect. %s.", name, remedy)
        roots = model_root or []
        deployment = None
        flags = _flags(context)
        if os.getenv("SAGEMAKER_MULTI_MODEL", "").lower() == "true":
            roots = roots or [_SAGEMAKER_MODEL_ROOT]
        if target or model_id or not roots:
            deployment = Deployment.locate(target, os.environ, flags)
            deployment.configuration.log()
        elif flags:
            flag = min(flags).replace("_", "-")
            raise typer.BadParameter(
                f"--{flag} needs a MODEL. For all, set OPTION_{min(flags).upper()}"
            )
        place = Placement.from_launcher(os.environ) if deployment else None
        if deployment and place and place.rank:
            supervise_follower(deployment, place)
        else:
            key = find_api_key(os.environ, deployment)
            run(deployment, Options(host, port, also_port, roots, key, cloudwatch_namespace))


def check(
    context: typer.Context,
    target: Target = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, and not a table.")] = False,
    instance_type: Annotated[
        str | None,
        typer.Option(help="Load nothing, and estimate whether it fits this, as in ml.g5.2xlarge."),
    ] = None,
    volume_size: Annotated[
        int | None, typer.Option(min=1, help="With --instance-type: the endpoint's volume, in GB.")
    ] = None,
    model_id: ModelId = None,
    revision: Revision = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    trust_remote_code: Trust = False,
    disable_custom_kernels: NoKernels = False,
) -> None:
    """Load and prove a model, or estimate its fit to an instance. Exits with 1 if it would fail."""
    import msgspec

    from rollserve.check import preflight
    from rollserve.check.table import print_fit, print_verdict
    from rollserve.fit import estimate_fit

    def print_json(result: msgspec.Struct) -> None:
        typer.echo(msgspec.json.format(msgspec.json.encode(result)))

    flags = _flags(context)
    if instance_type is not None:
        with reporting_errors():
            fit = estimate_fit(target, instance_type, os.environ, flags, volume_gb=volume_size)
        (print_json if json else print_fit)(fit)
        raise typer.Exit(0 if fit.fits else 1)
    if volume_size:
        raise typer.BadParameter("--volume-size needs --instance-type")
    with reporting_errors():
        verdict = preflight.check(target, os.environ, flags)
    (print_json if json else print_verdict)(verdict)
    raise typer.Exit(0 if verdict.ok else 1)


def _flags(context: typer.Context) -> dict[str, str]:
    """Returns the settings that were given as command-line options, ours or TGI's."""
    from rollserve.config.settings import KEYS

    given = {name: value for name, value in context.params.items() if name in KEYS and value}
    flags = {name: "true" if value is True else value for name, value in given.items()}
    return flags | dict(context.meta["tgi"])
