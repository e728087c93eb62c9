"""Divides an instance's memory among a model's replicas, weights and KV cache, as start-up does."""

from typing import Literal

import torch

from rollserve.config.placement import replica_environments
from rollserve.config.settings import (
    GPU_STEP,
    LARGE_CARD,
    LARGE_GPU_STEP,
    MAX_GPU_UTILIZATION,
    Settings,
)
from rollserve.config.vllm import ALLOW_VLLM
from rollserve.fit.cache import CacheCost, trained_length
from rollserve.fit.instances import Instance
from rollserve.fit.model import Model
from rollserve.fit.result import Fit
from rollserve.loading.gpu_defaults import fewest_gpus, vllm_tp_sizes
from rollserve.resources import format_bytes

Backend = Literal["native", "vllm", "transformers"]

_GIB = 1 << 30
# What start-up measures, and an estimate has to assume.
_HOST_SHARE = 0.05  # of an instance's memory, for the kernel and SageMaker's agent
_PROCESS_BYTES = _GIB // 2  # for the front, and for each worker
_STEP_BYTES, _LARGE_STEP_BYTES = 3 * _GIB // 2, 4 * _GIB  # a GPU's activations and graphs
_CARD_TOLERANCE = 1.02  # a driver may report a little more than EC2 does
_ECC_BYTES = {"T4": _GIB}  # which EC2 counts in a card's memory, and its driver does not

_REPORTED_LENGTHS = (1024, 4096, 32768)


class Budget:
    """The estimate for one model, with one set of settings, on one instance.

    With `best_case`, nothing is set aside and whatever is unsure costs nothing. A model that does
    not fit even so is certain not to.
    """

    def __init__(
        self, model: Model, settings: Settings, instance: Instance, best_case: bool = False
    ) -> None:
        self._model, self._settings, self._instance = model, settings, instance
        self._best_case = best_case
        self._card = instance.gpu_memory - _ECC_BYTES.get(instance.gpu_name or "", 0)
        self._backend = self._choose_backend()
        self._num_stages = settings.pipeline_parallel_degree if self._backend == "vllm" else 1
        own_length = model.spec.max_positions if model.spec else trained_length(model.text_config)
        self._length = settings.max_model_len or own_length
        self._own_length = own_length
        self._itemsize = 4 if settings.dtype == "fp32" else 2

    def estimate(self) -> Fit:
        fit = Fit(instance=self._instance, backend=self._backend, disk=self._model.file_bytes)
        self._place_ranks(fit)
        if not fit.problems:
            self._place_weights(fit)
        if self._model.generates and "ranks" not in fit.problems:
            self._place_cache(fit)
            self._check_own_length(fit)
        fit.fits = not fit.problems
        return fit

    def _check_own_length(self, fit: Fit) -> None:
        """Only the native backend goes beyond the length that the model was made for."""
        own = self._own_length
        if self._best_case or not own or (self._length or 0) <= own:
            return
        beyond = f"option.max_model_len is more than the model's own {own:,} tokens."
        if self._backend == "native":
            fit.warnings.append(beyond)
        else:
            fit.problems["context"] = beyond
            fit.max_model_len = min(fit.max_model_len or 0, own)

    def _choose_backend(self) -> Backend:
        """Returns the first candidate that would not decline the model. CUDA images have vLLM."""
        model, asked = self._model, self._settings.rolling_batch
        is_native = model.is_native and asked not in ("scheduler", "deepspeed")
        if not self._instance.gpus:
            return "native" if is_native else "transformers"
        layers = model.spec.layer_kinds if model.spec else ()
        is_native &= not (model.is_quantized or any(layer.lacks_on_gpu for layer in layers))
        if is_native and asked != "vllm" and (asked == "native" or self._settings.bits):
            return "native"
        is_declined = model.is_gguf or model.config.get("is_encoder_decoder") or not model.generates
        return "vllm" if asked in ALLOW_VLLM and not is_declined else "transformers"

    def _place_ranks(self, fit: Fit) -> None:
        settings, gpus, spec = self._settings, self._instance.gpus, self._model.spec
        asked, stages = settings.tensor_parallel_degree, self._num_stages
        tp_size = 1
        if self._backend != "transformers":
            if spec and self._backend == "native":
                workable = spec.tp_sizes
            else:  # for a CPU, it gives every size that suits the heads
                workable = vllm_tp_sizes(self._model.checkpoint, settings, torch.device("cpu"))
            possible = [size for size in self._wanted_sizes(workable) if size * stages <= gpus]
            tp_size = asked or max(possible, default=1)
            if spec and tp_size not in workable:
                fit.problems["ranks"] = f"The model's heads cannot be split {tp_size} ways."
        if 0 < gpus < tp_size * stages:
            fit.problems["ranks"] = (
                f"The settings ask for {tp_size * stages} GPUs, and there "
                f"{'is 1' if gpus == 1 else f'are {gpus}'}."
            )
        fit.tensor_parallel_degree, fit.pipeline_parallel_degree = tp_size, stages
        names = list(map(str, range(gpus)))
        fit.replicas = len(replica_environments(settings, (asked or tp_size) * stages, names))

    def _wanted_sizes(self, workable: list[int]) -> list[int]:
        """Returns the numbers of ranks up to the first on which the server expects to fit."""
        model, settings = self._model, self._settings
        if settings.takes_all_gpus or not (model.spec and self._length and self._instance.gpus):
            return workable
        size = model.file_bytes
        if self._backend == "native":
            size = model.native_bytes(settings, settings.bits and 8, gpus=1)
        share = min(settings.gpu_memory_utilization, MAX_GPU_UTILIZATION)
        budget = share * self._card * self._num_stages
        return fewest_gpus(model.spec, size, self._length, self._itemsize, budget)

    def _place_weights(self, fit: Fit) -> None:
        fit.usable_memory = self._gpu_memory() if self._instance.gpus else self._host_memory(fit)
        fit.weights = self._weight_bytes(fit)
        if fit.weights > fit.usable_memory:
            each = " on each GPU" if self._instance.gpus > 1 else ""
            fit.problems["weights"] = (
                f"The weights need {format_bytes(fit.weights)}{each}, and "
                f"{format_bytes(fit.usable_memory)} is usable."
            )

    def _gpu_memory(self) -> int:
        settings, card = self._settings, self._card
        share = min(settings.gpu_memory_utilization, MAX_GPU_UTILIZATION)
        if settings.kv_cache_memory_bytes or not self._model.generates:  # then no share applies
            share = 1 if self._best_case else MAX_GPU_UTILIZATION
        elif self._best_case and "gpu_memory_utilization" not in settings.model_fields_set:
            share = MAX_GPU_UTILIZATION  # vLLM has a default of its own
        if self._best_case:
            return int(share * card * _CARD_TOLERANCE)
        step = _LARGE_STEP_BYTES if card >= LARGE_CARD else _STEP_BYTES
        return max(0, int(share * card) - step)

    def _host_memory(self, fit: Fit) -> int:
        """Returns one replica's share."""
        memory = self._instance.memory
        if not self._best_case:
            memory -= 0 if self._instance.is_share else int(_HOST_SHARE * memory)
            memory -= _PROCESS_BYTES * (1 + fit.replicas * fit.tensor_parallel_degree)
        return max(0, memory) // fit.replicas

    def _weight_bytes(self, fit: Fit) -> int:
        model, settings, on_gpu = self._model, self._settings, bool(self._instance.gpus)
        ranks = fit.tensor_parallel_degree * self._num_stages
        if self._backend == "native":
            bits = settings.bits and (8 if on_gpu else settings.bits)  # a GPU has no int4
            return model.native_bytes(settings, bits, ranks if on_gpu else 0)
        if self._backend == "vllm":
            in_blocks = 1 if "fp8" in settings.quantize else None
            return model.loaded_bytes(self._itemsize, in_blocks) // ranks
        # transformers takes fp32 on a CPU if that leaves room, and else 16 bits.
        wide = model.loaded_bytes(4)
        is_wide = not (on_gpu or self._best_case) and 1.25 * wide <= fit.usable_memory
        return wide if is_wide else model.loaded_bytes(self._itemsize)

    def _place_cache(self, fit: Fit) -> None:
        settings, length = self._settings, self._length
        left = max(0, fit.usable_memory - fit.weights)
        # On a CPU, the other half is for the front and users' code.
        usual = left if self._instance.gpus else left // 2
        fit.kv_cache = int(settings.kv_cache_memory_bytes or usual)
        if fit.kv_cache > left and not fit.problems:
            fit.problems["KV cache"] = (
                f"option.kv_cache_memory_bytes is {format_bytes(fit.kv_cache)}, and "
                f"{format_bytes(left)} is left after the weights."
            )
        cost = self._cache_cost(fit.tensor_parallel_degree)
        if cost is None:
            return
        fit.kv_cache_per_token = sum(cost.per_token.values())
        fit.windowed_per_token = sum(n for kind, n in cost.per_token.items() if kind.window)
        fit.state_per_sequence, fit.wanted_context = cost.state, length
        if length and not fit.problems:
            self._size_batches(fit, cost, fit.kv_cache, length)

    def _size_batches(self, fit: Fit, cost: CacheCost, memory: int, length: int) -> None:
        batch_size, max_chunk = self._step_sizes()
        if self._backend == "vllm":  # whose one pool lends blocks to any layer, and to states
            longest = cost.longest(memory - cost.state, length, 1, max_chunk // 2)
            state = cost.state
        else:  # states get up to half, at the start
            if cost.state:
                batch_size = min(batch_size, max(1, memory // 2 // cost.state))
            memory, state = memory - batch_size * cost.state, 0
            longest = cost.longest(memory, length, batch_size, max_chunk)
        fit.max_model_len, fit.max_batch_size = longest, batch_size
        if not longest or (self._settings.max_model_len and longest < length):
            fit.problems["context"] = (
                f"The KV cache holds {longest:,} tokens, less than one sequence of {length:,}."
            )
        for own in filter(None, [*(n for n in _REPORTED_LENGTHS if n < longest), longest]):
            count = memory // (cost.of_sequence(own, max_chunk) + state)
            fit.sequences[own] = min(batch_size, max(1, count))

    def _step_sizes(self) -> tuple[int, int]:
        """Returns the most sequences and tokens in a step."""
        settings, given = self._settings, self._settings.model_fields_set
        count, tokens = settings.max_rolling_batch_size, settings.max_rolling_batch_prefill_tokens
        if not self._instance.gpus or self._backend == "transformers":
            return count, tokens
        usual = LARGE_GPU_STEP if self._card >= LARGE_CARD else GPU_STEP
        return (
            count if "max_rolling_batch_size" in given else usual[0],
            tokens if "max_rolling_batch_prefill_tokens" in given else usual[1],
        )

    def _cache_cost(self, tp_size: int) -> CacheCost | None:
        model, itemsize = self._model, self._cache_itemsize()
        tp_size = tp_size if self._instance.gpus else 1  # ranks on a CPU share its memory
        if model.spec and not (self._best_case and self._backend == "transformers"):
            on_vllm = self._backend == "vllm"
            return CacheCost.of_spec(model.spec, itemsize, tp_size, self._num_stages, on_vllm)
        if self._best_case:
            return None
        return CacheCost.of_config(model.text_config, itemsize, tp_size, self._num_stages)

    def _cache_itemsize(self) -> int:
        model, settings = self._model, self._settings
        if self._backend == "vllm":
            asked = settings.others.get("kv_cache_dtype", "auto").lower()
            own = model.checkpoint.quantization  # which may ask for an FP8 cache itself
            nested = own.get("quantization") or own
            is_own = own.get("kv_cache_scheme") or nested.get("kv_cache_quant_algo")
            if "8" in asked or (asked == "auto" and is_own):
                return 1
        if self._instance.gpus:
            return self._itemsize
        is_bf16 = model.dtype == torch.bfloat16 or (
            settings.dtype == "bf16" and model.dtype.itemsize > 2
        )
        is_mixed = settings.dtype != "fp32" and (is_bf16 or settings.bits or model.is_quantized)
        return 2 if is_mixed and self._instance.has_bf16 and self._backend == "native" else 4
