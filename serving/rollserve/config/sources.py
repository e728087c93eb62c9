"""Gathers a model's properties from its file and the environment, with LMI's precedence."""

import difflib
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollserve.config import API_KEY, adapters, hosting_standards, tgi, torchserve, vllm_container
from rollserve.config.entry_point import script_in
from rollserve.config.foreign_keys import (
    CHANGE_REPLIES,
    CHANGE_REPLIES_UNLESS_ON_VLLM,
    HINTS,
    NOT_HONOURED,
    VLLM_HINTS,
)
from rollserve.config.properties import read_properties, tidy
from rollserve.config.settings import (
    ALIASES,
    KEYS,
    KNOWN,
    UNPREFIXED,
    Settings,
    full_name,
)
from rollserve.config.unread import stem_of, unread_variables, why_unread
from rollserve.config.vllm import NOT_PASSED_ON, starts_from_vllm
from rollserve.logs import SECRET_NAME

logger = logging.getLogger(__name__)

PROPERTIES_FILE = "serving.properties"
_COMMAND_LINE = "the command line"
_PAYLOAD_IN_MB = "SAGEMAKER_MAX_PAYLOAD_IN_MB"

_ABOVE_THE_FILE = {
    "SAGEMAKER_STARTUP_TIMEOUT": "model_loading_timeout",
    "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": "predict_timeout",
    "SAGEMAKER_MAX_REQUEST_SIZE": "max_request_size",
    "SAGEMAKER_NUM_MODEL_WORKERS": "maxWorkers",
}
_LAST_RESORTS = {
    "HF_MODEL_ID": "model_id",
    "HF_REVISION": "revision",
    "HF_MODEL_REVISION": "revision",
    "HF_TASK": "task",
    "HF_MODEL_QUANTIZE": "quantize",
    "HF_MODEL_TRUST_REMOTE_CODE": "trust_remote_code",
    "HF_TRUST_REMOTE_CODE": "trust_remote_code",
    "DJL_ENTRY_POINT": "entryPoint",
    "TENSOR_PARALLEL_DEGREE": "tensor_parallel_degree",
    "PIPELINE_PARALLEL_DEGREE": "pipeline_parallel_degree",
    "SM_NUM_GPUS": "tensor_parallel_degree",
    "MODEL_LOADING_TIMEOUT": "model_loading_timeout",
    "PREDICT_TIMEOUT": "predict_timeout",
    "DISABLE_CUSTOM_KERNELS": "disable_custom_kernels",
    **{name.upper(): key for name, key in tgi.UNMISTAKABLE.items()},
    "SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "enable_stateful_sessions",
    "SAGEMAKER_SESSIONS_EXPIRATION": "sessions_expiration",
    "SAGEMAKER_SESSIONS_PATH": "sessions_path",
    "SAGEMAKER_TS_BATCH_SIZE": "batch_size",
    "SAGEMAKER_TS_MAX_BATCH_DELAY": "max_batch_delay",
}
_LMI_MARKS = (
    "OPTION_MODEL_ID",
    "OPTION_ENGINE",
    "OPTION_ENTRYPOINT",
    "OPTION_ROLLING_BATCH",
    "OPTION_ASYNC_MODE",
    "OPTION_TGI_COMPAT",
    "TENSOR_PARALLEL_DEGREE",
)
_TEMPLATE = re.compile(r"\{[{%]")  # Jinja, in which a `#` does not begin a comment
_DEFAULT_ACCEPT = "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT"
_REAL_TIME_SECONDS = 60  # for which SageMaker waits on an unstreamed call
_START_UP_SECONDS = 3600  # and, at most, on a container's first health check


@dataclass(frozen=True)
class Property:
    """One property's value, and where it came from."""

    value: str
    source: str
    written: str  # the key as the user wrote it


@dataclass(frozen=True)
class Configuration:
    """A model's properties as text, with their sources, before they are validated as Settings."""

    properties: dict[str, Property]  # by the name that a handler sees: without `option.`
    overridden: list[tuple[str, Property]] = field(default_factory=list)  # values that lost, by key
    unread: list[str] = field(default_factory=list)  # a warning for each such variable or file

    @classmethod
    def gather(
        cls, model_dir: Path | None, environ: Mapping[str, str], flags: Mapping[str, str] = {}
    ) -> "Configuration":
        properties: dict[str, Property] = {}
        overridden = []
        for written, value, source in _candidates(model_dir, environ, flags):
            spelling = written.removeprefix("option.")
            key = ALIASES.get(spelling, spelling)
            if key in KNOWN and not _TEMPLATE.search(value):
                value = tidy(value)
                if not value:
                    continue
            if key in properties and source in (PROPERTIES_FILE, *environ):
                overridden.append((key, Property(value, source, written)))
            for name in (key, spelling):  # a user's handler looks for the spelling that they used
                properties.setdefault(name, Property(value, source, written))
        sources = {entry.source for entry in (*properties.values(), *(e for _, e in overridden))}
        differing = [
            (k, e) for k, e in overridden if e.value.lower() != properties[k].value.lower()
        ]
        return cls(properties, differing, list(_unread(model_dir, environ, sources)))

    def replacing(self, key: str, value: str) -> "Configuration":
        """Returns a copy in which a key has a new value, under each of its spellings."""
        same = {
            k: replace(entry, value=value)
            for k, entry in self.properties.items()
            if ALIASES.get(k, k) == key
        }
        return replace(self, properties=self.properties | same)

    def values(self) -> dict[str, str]:
        return {key: entry.value for key, entry in self.properties.items()}

    def settings(self) -> Settings:
        sources = {key: f"from {entry.source}" for key, entry in self.properties.items()}
        return Settings.parse(self.values(), sources)

    def warnings(self) -> list[str]:
        """Returns a warning for each key that will not do what its author may think."""
        found = []
        for_vllm = starts_from_vllm(self.settings())
        refused = CHANGE_REPLIES | CHANGE_REPLIES_UNLESS_ON_VLLM
        for key, entry in self.properties.items():
            where = f"{entry.written} (from {entry.source})"
            if for_vllm and (
                key not in KNOWN or key in NOT_HONOURED | CHANGE_REPLIES_UNLESS_ON_VLLM
            ):
                continue  # only the worker can tell which of these vLLM takes
            if key in NOT_HONOURED and entry.value.lower() not in NOT_HONOURED[key]:
                found.append(f"{where} is not supported, and has no effect on rollserve.")
            elif key in refused and entry.value.lower() not in refused[key]:
                found.append(f"{where} is not supported, so only your own handler can serve it.")
            elif key == "api_key":
                found.append(
                    f"{where} is for your own handler. To guard the server, set {API_KEY}."
                )
            elif key == "engine" and entry.value.lower() not in ("python", "mpi", "deepspeed"):
                found.append(f"{where} is {entry.value}; the model is served by rollserve's own.")
            elif key not in KNOWN and key not in ALIASES:
                effect = "so only your own handler will see it"
                if entry.source.startswith(vllm_container.PREFIX):
                    effect = "so it has an effect only where vLLM serves"
                    if key in NOT_PASSED_ON:
                        effect = f"and has no effect: {NOT_PASSED_ON[key]}"
                found.append(f"{where} is not a rollserve setting, {effect}.{suggestion_for(key)}")
        for key, lost in self.overridden:
            winner = self.properties[key].source
            found.append(f"{lost.written} (from {lost.source}) is overridden, from {winner}.")
        return [*found, *self.unread, *self._timeout_warnings()]

    def _timeout_warnings(self) -> Iterator[str]:
        settings = self.settings()
        budget, given = settings.time_budget, settings.model_fields_set
        if (budget or 0) >= settings.predict_timeout:
            yield "option.time_budget has no effect, as option.predict_timeout comes first."
        key = "time_budget" if budget else "predict_timeout"
        seconds = budget or settings.predict_timeout
        # Only Batch Transform and asynchronous endpoints set the payload in megabytes.
        size = self.properties.get("max_request_size")
        is_offline = size is not None and size.source == _PAYLOAD_IN_MB
        if key in given and seconds > _REAL_TIME_SECONDS and not is_offline:
            yield (
                f"option.{key} is {seconds:g} s, but a real-time SageMaker endpoint ends an "
                f"unstreamed call after {_REAL_TIME_SECONDS} s. Stream, or set "
                "option.time_budget=55."
            )
        if settings.model_loading_timeout > _START_UP_SECONDS:
            yield (
                f"option.model_loading_timeout is {settings.model_loading_timeout} s, but "
                f"SageMaker gives a container at most {_START_UP_SECONDS} s to pass a health check."
            )

    def describe(self) -> list[str]:
        """Returns a line for each key that was set, with its source. Secrets are hidden."""
        lines = []
        for key, entry in self.properties.items():
            if key not in ALIASES:
                value = "(hidden)" if key == "env" or SECRET_NAME.search(key) else entry.value
                name = full_name(key) if key in KNOWN else entry.written
                note = "; a hint that rollserve does not need" if key in HINTS else ""
                note = "; for vLLM only" if key in VLLM_HINTS else note
                lines.append(f"{name} = {value} (from {entry.source}{note})")
        return lines

    def log(self) -> None:
        for line in self.describe():
            logger.info("%s", line)
        defaults = (
            f"{key}={value}"
            for key, value in self.settings().model_dump(by_alias=True).items()
            if key not in self.properties and value not in (None, "", "{}")
        )
        logger.info("Defaults: %s", ", ".join(defaults))
        self.log_warnings()

    def log_warnings(self) -> None:
        for warning in self.warnings():
            logger.warning("%s", warning)


def setting_of(variable: str) -> str | None:
    """Returns the setting that an environment variable can give, if any."""
    given = _candidates(None, {variable: "1"}, {})
    keys = (written.removeprefix("option.") for written, _, source in given if source == variable)
    return next((ALIASES.get(key, key) for key in keys), None)


def _candidates(
    model_dir: Path | None, environ: Mapping[str, str], flags: Mapping[str, str]
) -> Iterator[tuple[str, str, str]]:
    """Yields each key, value and source, highest precedence first."""

    def named(variables: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
        return ((full_name(k), environ[v], v) for v, k in variables.items() if environ.get(v))

    def prefixed(prefix: str) -> dict[str, str]:
        suffixes = {v: v.removeprefix(prefix) for v in sorted(environ) if v.startswith(prefix)}
        return {v: key.lower() if key.isupper() else key for v, key in suffixes.items()}

    yield from ((full_name(key), value, _COMMAND_LINE) for key, value in flags.items())
    yield from named(_ABOVE_THE_FILE)
    if megabytes := environ.get(_PAYLOAD_IN_MB):  # 0 is no limit
        yield "max_request_size", "1TiB" if megabytes == "0" else f"{megabytes}MiB", _PAYLOAD_IN_MB
    # Above the file, which may have come with the weights, and which that container never reads.
    yield from ((full_name(k), value, v) for k, value, v in vllm_container.properties(environ))
    if model_dir and (model_dir / PROPERTIES_FILE).exists():
        in_file = read_properties(model_dir / PROPERTIES_FILE)
        # A key with the prefix wins over the same key without.
        entries = sorted(in_file.items(), key=lambda entry: "option." not in entry[0])
        yield from ((key, value, PROPERTIES_FILE) for key, value in entries)
    if model_dir and (archive := torchserve.ModelArchive.find(model_dir)):
        yield from archive.properties()
    yield from named(prefixed("OPTION_"))
    yield from named(
        {v: k for v, k in prefixed("SERVING_").items() if ALIASES.get(k, k) in UNPREFIXED}
    )
    looks_like_lmis = any(map(environ.get, _LMI_MARKS))
    vllm_mark = next(iter(vllm_container.variables(environ)), None)
    if not (vllm_mark or looks_like_lmis):
        vllm_mark = hosting_standards.mark_of(model_dir, environ)
    if vllm_mark and environ.get("HF_MODEL_ID") and model_dir and _has_weights(model_dir):
        yield full_name("model_id"), str(model_dir), "the model folder, as in AWS's vLLM container"
    yield from named(_LAST_RESORTS)
    if model_dir and any(model_dir.glob(f"{adapters.FOLDER}/*/adapter_config.json")):
        yield full_name("enable_lora"), "true", f"the {adapters.FOLDER}/ folder"

    # TGI's plainest names, such as DTYPE, could mean anything to a user's own handler.
    own_files = (PROPERTIES_FILE, "model.py", "code/inference.py", torchserve.MANIFEST)
    has_files = model_dir and any((model_dir / name).exists() for name in own_files)
    if vllm_mark:
        yield full_name("reply_profile"), "vllm", f"{vllm_mark}, as in AWS's vLLM container"
    elif not (has_files or looks_like_lmis):
        yield from named(tgi.VARIABLES)
        if mark := next(filter(environ.get, tgi.MARKS), None):
            yield full_name("reply_profile"), "tgi", f"TGI's {mark}"


def _has_weights(folder: Path) -> bool:
    weights = (*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))
    return (folder / "config.json").exists() and any("adapter_" not in f.name for f in weights)


def _unread(model_dir: Path | None, environ: Mapping[str, str], read: set[str]) -> Iterator[str]:
    """Yields a warning for each variable or file that was meant for a server, and has no effect."""
    for name in unread_variables(environ, read):
        yield why_unread(name, _nearest(stem_of(name)))
    for name in vllm_container.variables(environ):
        key = vllm_container.key_of(name)
        ours = KEYS.get(ALIASES.get(key, key))
        is_off_anyway = (ours and ours.default is False) or key in HINTS or key.startswith("no_")
        if environ[name].strip().lower() == "false" and not is_off_anyway:
            yield (
                f"{name}=false keeps the default, as in AWS's vLLM container. To turn off what is "
                f"on by default, set {vllm_container.PREFIX}NO_{key.upper()}=true."
            )
    if environ.get(_DEFAULT_ACCEPT) and not (model_dir and script_in(model_dir)):
        yield f"{_DEFAULT_ACCEPT} has no effect, as only a toolkit script's replies follow it."
    if model_dir and hosting_standards.has_misplaced_script(model_dir, environ):
        remedy = f"{hosting_standards.FILE_NAME}=code/model.py"
        yield f"code/model.py is not run, here or in AWS's vLLM container. Set {remedy}."


def suggestion_for(key: str, also_known: Collection[str] = ()) -> str:
    """Returns a sentence, to end a warning with, if an unknown key is near one of ours."""
    return "".join(f" The nearest is {name}." for name in _nearest(key, also_known))


def _nearest(key: str, also_known: Collection[str] = ()) -> list[str]:
    """Returns the known key that was probably meant, in a list that is empty if none is near."""
    by_lower_case = {known.lower(): known for known in (*(KNOWN - HINTS), *also_known)}
    stem = key.lower().rpartition(".")[2] or key
    matches = difflib.get_close_matches(stem, by_lower_case, n=1)
    return [full_name(by_lower_case[match]) for match in matches]
