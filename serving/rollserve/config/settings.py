"""The settings that rollserve honours. A field's description says which values it allows."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
)

from rollserve.api_formats import Profile
from rollserve.config import MAX_DRAFT, vllm_container
from rollserve.config.foreign_keys import (
    CHANGE_REPLIES,
    CHANGE_REPLIES_UNLESS_ON_VLLM,
    HINTS,
    NOT_HONOURED,
)
from rollserve.errors import SettingsError

# LMI writes these without `option.`. Either way is accepted for any key, as it is there.
UNPREFIXED = frozenset(
    [
        "engine",
        "job_queue_size",
        "max_request_size",
        "max_response_size",
        "batch_size",
        "max_dynamic_batch_size",
        "max_batch_delay",
        "minWorkers",
        "maxWorkers",
        "load_on_devices",
    ]
)

ALIASES = {
    "data_type": "dtype",
    "entrypoint": "entryPoint",
    "lora_modules": "lora_adapters",
    "max_dynamic_batch_size": "batch_size",
    "max_input_length": "max_input_tokens",
    "max_num_batched_tokens": "max_rolling_batch_prefill_tokens",
    "max_num_seqs": "max_rolling_batch_size",
    "min_workers": "minWorkers",
    "max_workers": "maxWorkers",
    "model": "model_id",
    "num_speculative_tokens": "speculative_length",
    "pipeline_parallel_size": "pipeline_parallel_degree",
    "quantization": "quantize",
    "s3url": "model_id",
    "speculative_model": "speculative_draft_model",
    "tensor_parallel_size": "tensor_parallel_degree",
}

_DTYPES = {
    **dict.fromkeys(("float32", "float"), "fp32"),
    **dict.fromkeys(("float16", "half"), "fp16"),
    "bfloat16": "bf16",
}
# LMI's, TGI's and ipex-llm's names for quantising at load. Their other names describe a checkpoint.
_BITS: dict[str, Literal[4, 8]] = {
    **dict.fromkeys(
        ("int8", "bitsandbytes", "bitsandbytes8", "dynamic_int8", "eetq", "sym_int8"), 8
    ),
    **dict.fromkeys(
        ("int4", "bitsandbytes4", "bitsandbytes-nf4", "bitsandbytes-fp4", "sym_int4"), 4
    ),
}
# The names that LMI, TGI and vLLM have for checkpoints that are already quantised, or for FP8.
_QUANTIZED_FORMATS = re.compile(
    r"(auto_)?(awq|gptq)\w*|\w*(fp4|fp8)\w*|marlin|modelopt\w*|compressed-tensors|exl2|smoothquant"
    r"|gguf|quark|torchao|inc|humming|online|fp_quant|moe_wna16|experts_int8|\w+_weight_only"
    r"|squeezellm|aqlm|deepspeedfp|hqq|auto-round|static_int8"
    r"|\w*bitblas|rtn|ipex|cpu_\w+|tpu_int8|neuron_quant|qqq"
)
_VLLM_BATCH_SIZE = 256  # LMI's default with `rolling_batch=vllm`
# The default sequences and tokens in a step on a GPU, and on one of 80 GB or more.
GPU_STEP, LARGE_GPU_STEP = (256, 2048), (1024, 8192)
LARGE_CARD = 70 << 30  # bytes, from which a GPU takes the larger step
_MAX_IMAGES = 16  # in one request, unless a setting says otherwise
MAX_GPU_UTILIZATION = 0.95  # TGI's users ask for 1, and mean all that is left over


def _with_suffix(value: Any) -> Any:
    """Parses a number as vLLM spells it: 32k is 32,000, and 32K is 32,768."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", str(value))
    if not found:
        return value
    base = 1024 if found[2].isupper() else 1000
    return round(float(found[1]) * base ** ("kmgt".index(found[2].lower()) + 1))


def _length(value: Any) -> Any:
    return None if str(value).lower() in ("auto", "-1") else _with_suffix(value)


def _quantization(name: str) -> str:
    if not (name == "none" or name in _BITS or _QUANTIZED_FORMATS.fullmatch(name)):
        raise ValueError(name)
    return name


def _json_object(text: str) -> str:
    if not isinstance(json.loads(text), dict):
        raise ValueError(text)
    return text


def _image_limit(limits: str) -> Any:
    """Returns the number of images in vLLM's JSON, where it may be alone or an object's `count`."""
    given = json.loads(limits).get("image", _MAX_IMAGES)
    return given.get("count", _MAX_IMAGES) if isinstance(given, dict) else given


def _media_limits(text: str) -> str:
    """Returns vLLM's limits as JSON. Its older form is `image=4,video=0`."""
    if re.fullmatch(r"\w+=\d+(,\s*\w+=\d+)*", text):
        return json.dumps({kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", text)})
    count = _image_limit(_json_object(text))
    if not isinstance(count, int) or count < 0:
        raise ValueError("the number of images is no whole number")
    return text


def _first_name(text: str) -> str:
    """Returns the first of the names that vLLM's flag may list, which is the one in its replies."""
    return next(iter(vllm_container.words(text)), "")


def _adapter_list(text: str) -> str:
    """Returns adapters as TGI lists them. vLLM has `name=path` or an object for each."""
    entries = []
    for word in vllm_container.words(text):
        match json.loads(word) if word.startswith("{") else None:
            case {"name": name, "path": path}:
                entries.append(f"{name}={path}")
            case None:
                entries += re.split(r"(?<![,=\s])\s+(?=[^\s/,=]+=)", word)
            case _:
                raise ValueError(word)
    return ",".join(entries)


def _rope_scaling(text: str) -> str:
    return text if text in ("linear", "dynamic") else _json_object(text)


# Kept as text, in which form ranks and handlers get them.
_Json = Annotated[str, AfterValidator(_json_object), Field(description="a JSON object")]
_lower = BeforeValidator(str.lower)
_Size = Field(gt=0, description="a size, such as 500MB or 4GiB")
_Seconds = Field(gt=0, le=10**6, description="seconds, above 0 and up to a million")
_Count = Field(ge=1, lt=2**31, description="a whole number, 1 or more")


class Settings(BaseModel):
    """A model's validated settings. docs/configuration.md describes each."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    engine: str = "Python"
    entry_point: Annotated[str | None, Field(alias="entryPoint")] = None
    handler: str = "handle"
    toolkit: Annotated[Literal["auto", "huggingface", "pytorch"], _lower] = "auto"
    job_queue_size: Annotated[int, _Count] = 1000
    max_request_size: Annotated[ByteSize, _Size] = ByteSize(64 << 20)
    max_response_size: Annotated[ByteSize, _Size] = ByteSize(64 << 20)
    env: str = ""
    model_loading_timeout: Annotated[int, _Count] = 1800
    predict_timeout: Annotated[float, _Seconds] = 3600  # the longest that SageMaker ever waits
    stall_timeout: Annotated[float, _Seconds] = 240  # what LMI gives a handler's call
    time_budget: Annotated[float | None, _Seconds] = None
    mpi_mode: bool = False
    min_workers: Annotated[int | None, _Count, Field(alias="minWorkers")] = None
    max_workers: Annotated[int | None, _Count, Field(alias="maxWorkers")] = None
    batch_size: Annotated[int | None, _Count] = None
    max_batch_delay: Annotated[
        int, Field(ge=0, le=60_000, description="milliseconds, from 0 to 60000")
    ] = 100

    model_id: str | None = None
    revision: str | None = None
    served_model_name: Annotated[
        str | None, AfterValidator(_first_name), Field(description="a name, or a JSON list of them")
    ] = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    hf_overrides: _Json = "{}"
    rope_scaling: Annotated[
        str, AfterValidator(_rope_scaling), Field(description="linear, dynamic or a JSON object")
    ] = "{}"
    rope_factor: Annotated[float | None, Field(gt=0, description="a number above 0")] = None
    rope_theta: Annotated[float | None, Field(gt=0, description="a number above 0")] = None
    task: Annotated[
        str | None, BeforeValidator(lambda name: None if name.lower() == "auto" else name.lower())
    ] = None
    runner: Annotated[Literal["auto", "generate", "pooling"], _lower] = "auto"
    convert: Annotated[Literal["auto", "none", "embed", "classify"], _lower] = "auto"
    normalize: bool = True
    trust_remote_code: bool = False
    dtype: Annotated[
        Literal["auto", "fp32", "fp16", "bf16", "int8"],
        BeforeValidator(lambda name: _DTYPES.get(name.lower(), name.lower())),
    ] = "auto"
    quantize: Annotated[
        str,
        AfterValidator(_quantization),
        _lower,
        Field(description="int8, int4, none, or a name that LMI, TGI or vLLM has for a format"),
    ] = "none"
    load_in_8bit: bool = False
    load_in_4bit: bool = False

    rolling_batch: Annotated[
        Literal[
            "auto", "native", "lmi-dist", "trtllm", "scheduler", "deepspeed", "vllm", "disable"
        ],
        _lower,
    ] = "auto"
    max_rolling_batch_size: Annotated[int, _Count] = 32
    max_rolling_batch_prefill_tokens: Annotated[int, _Count, BeforeValidator(_with_suffix)] = 512
    target_step_seconds: Annotated[float, _Seconds] = 0.5
    max_model_len: Annotated[
        int | None,
        Field(
            ge=2, lt=2**31, description="a whole number, 2 or more, such as 4096 or 32k; or auto"
        ),
        BeforeValidator(_length),
    ] = None
    tensor_parallel_degree: Annotated[
        int | None,
        Field(ge=1, le=1024, description="a whole number from 1 to 1024, or max"),
        BeforeValidator(lambda value: None if str(value).lower() == "max" else value),
    ] = None
    pipeline_parallel_degree: Annotated[int, _Count] = 1
    max_input_tokens: Annotated[int | None, _Count] = None
    kv_cache_memory_bytes: Annotated[ByteSize | None, _Size, BeforeValidator(_with_suffix)] = None
    gpu_memory_utilization: Annotated[
        float, Field(gt=0, le=1, description="a number above 0, and at most 1")
    ] = 0.9
    enforce_eager: bool = False
    enable_prefix_caching: bool = True
    speculative_length: Annotated[
        int | None, Field(ge=0, le=MAX_DRAFT, description=f"a whole number from 0 to {MAX_DRAFT}")
    ] = None
    speculative_draft_model: str | None = None
    speculative_config: Annotated[
        str | None, AfterValidator(_json_object), Field(description="a JSON object")
    ] = None
    disable_custom_kernels: bool = False
    fallback: bool = True
    enable_lora: bool = False
    lora_adapters: Annotated[
        str | None,
        AfterValidator(_adapter_list),
        Field(description='name=path,name=path, or JSON objects with a "name" and a "path"'),
    ] = None
    language_model_only: bool = False
    limit_mm_per_prompt: Annotated[
        str, AfterValidator(_media_limits), Field(description='a JSON object such as {"image": 4}')
    ] = "{}"
    mm_processor_kwargs: _Json = "{}"
    allowed_media_domains: str = ""

    reply_profile: Annotated[
        Literal["auto", "rolling", "0.23", "async", "dynamic", "tgi", "vllm"], _lower
    ] = "auto"
    output_formatter: Annotated[Literal["json", "jsonlines", "sse", "none"], _lower] = "none"
    tgi_compat: bool = False
    async_mode: bool = False
    enable_streaming: Annotated[Literal["false", "true", "huggingface"], _lower] = "false"
    chat_template: str | None = None
    default_chat_template_kwargs: _Json = "{}"
    sanitize_control_tokens: bool = True
    tool_call_parser: Annotated[str, _lower] = "auto"
    reasoning_parser: Annotated[str, _lower] = "auto"
    generation_config: str = "auto"
    override_generation_config: _Json = "{}"
    decoding_strategy: Annotated[Literal["greedy", "sampling", "contrastive"], _lower] = "greedy"

    enable_stateful_sessions: bool | None = None
    sessions_expiration: Annotated[int, _Count] = 1200
    sessions_path: str | None = None

    others: dict[str, str] = Field({}, exclude=True)  # the keys that are not ours, for vLLM

    @property
    def profile(self) -> Profile:
        """The reply format of `/invocations`: the one set, or else the one LMI would choose."""
        if self.reply_profile != "auto":
            return self.reply_profile
        if self.async_mode or (self.entry_point or "").endswith("vllm_async_service"):
            return "async"
        dynamic = self.rolling_batch == "disable" or (self.batch_size or 1) > 1
        streaming = self.enable_streaming != "false" and not self.rolls_by_name
        return "dynamic" if dynamic or streaming else "rolling"

    @property
    def rolls_by_name(self) -> bool:
        """Whether a rolling batch was asked for explicitly, and is not merely the default."""
        named = "rolling_batch" in self.model_fields_set and self.rolling_batch != "disable"
        return named and (self.batch_size or 1) == 1

    @property
    def handler_timeout(self) -> float:
        """The seconds for one call of a handler. An explicit `predict_timeout` can raise it."""
        given = "predict_timeout" in self.model_fields_set
        return max(self.stall_timeout, self.predict_timeout if given else 0)

    @property
    def is_mpi(self) -> bool:
        return self.mpi_mode or self.engine.lower() in ("mpi", "deepspeed", "fastertransformer")

    @property
    def takes_all_gpus(self) -> bool:
        """Whether an unset degree means all GPUs, as `max` does, and as it does for LMI and TGI."""
        lmi_keys = {"tensor_parallel_degree", "engine", "entry_point", "async_mode", "tgi_compat"}
        names_lmi_backend = self.rolls_by_name and self.rolling_batch != "native"
        is_lmi = bool(lmi_keys & self.model_fields_set) or names_lmi_backend or self.mpi_mode
        return is_lmi or self.reply_profile == "tgi"

    @property
    def cpu_replicas(self) -> int:
        """The number of replicas on CPUs. It is fixed, where LMI's would grow under load."""
        return min(self.min_workers or self.max_workers or 1, self.max_workers or 2**31)

    @property
    def has_sessions(self) -> bool:
        """They are on by default as in LMI, and off as in AWS's vLLM container."""
        given = self.enable_stateful_sessions
        return self.profile != "vllm" if given is None else given

    @property
    def lora(self) -> bool:
        return self.enable_lora or self.lora_adapters is not None

    @property
    def bits(self) -> Literal[4, 8] | None:
        """The width to which weights are to be quantised as they load, if any."""
        if self.quantize != "none":
            return _BITS.get(self.quantize)
        if self.load_in_4bit:
            return 4
        return 8 if self.load_in_8bit or self.dtype == "int8" else None

    @property
    def quantized_by(self) -> str:
        """The setting that asks for quantisation, as messages name it."""
        if self.quantize != "none":
            return f"option.quantize={self.quantize}"
        return "option.dtype=int8" if self.dtype == "int8" else f"option.load_in_{self.bits}bit"

    @property
    def worker_environment(self) -> dict[str, str]:
        """The variables in `option.env`, which is K=V,K=V."""
        pairs = (entry.partition("=") for entry in self.env.split(","))
        return {name.strip(): value.strip() for name, equals, value in pairs if equals}

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else int(_image_limit(self.limit_mm_per_prompt))

    @property
    def media_hosts(self) -> list[str]:
        """The hosts from which an image may be fetched. They are listed as JSON, or with commas."""
        return re.findall(r"[\w.-]+", self.allowed_media_domains.lower())

    def unsupported(self, on_vllm: bool) -> list[str]:
        """Returns the given settings that would change replies elsewhere, and cannot here."""
        keys = CHANGE_REPLIES if on_vllm else CHANGE_REPLIES | CHANGE_REPLIES_UNLESS_ON_VLLM
        found = [k for k, same in keys.items() if self.others.get(k, "").lower() not in ("", *same)]
        if self.decoding_strategy == "contrastive":
            found.append("decoding_strategy=contrastive")
        return list(map(full_name, found))

    @classmethod
    def parse(cls, properties: Mapping[str, Any], sources: Mapping[str, str] = {}) -> "Settings":
        """Validates properties, named as a handler sees them. `sources` says where each was set."""
        given = {
            key: str(value)
            for key, value in properties.items()
            if key in KEYS and value not in (None, "")
        }
        if given.get("rolling_batch", "").lower() == "vllm":
            given.setdefault("max_rolling_batch_size", str(_VLLM_BATCH_SIZE))
        try:
            others = {k: str(v) for k, v in properties.items() if ALIASES.get(k, k) not in KEYS}
            return cls.model_validate(given | {"others": others})
        except ValidationError as error:
            problems = []
            for key in dict.fromkeys(str(detail["loc"][0]) for detail in error.errors()):
                source = f" ({sources[key]})" if key in sources else ""
                problems.append(
                    f"{full_name(key)}={given[key]!r}{source} is not allowed: use {_allowed(key)}."
                )
            raise SettingsError("\n".join(problems)) from None


KEYS = {
    field.alias or name: field for name, field in Settings.model_fields.items() if not field.exclude
}
KNOWN = frozenset([*KEYS, *NOT_HONOURED, *CHANGE_REPLIES, *CHANGE_REPLIES_UNLESS_ON_VLLM, *HINTS])


def full_name(key: str) -> str:
    """Returns a key as `serving.properties` spells it."""
    return key if key in UNPREFIXED else f"option.{key}"


def _allowed(key: str) -> str:
    """Describes a key's allowed values, for an error message."""
    field = KEYS[key]
    if get_origin(field.annotation) is Literal:
        return "one of " + ", ".join(get_args(field.annotation))
    return "true or false" if field.annotation is bool else field.description or "text"
