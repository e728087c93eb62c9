"""The stage that uses a real server as clients do: sampling options, an adapter, and a crash."""

import json
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from rollserve.gpu_check.models import Figures, Models, require
from rollserve.gpu_check.server import Server, serving

_PROMPT = "The old teacher found the small book near the river"


def features(models: Models, backend: str = "native") -> Iterator[Figures]:
    folder = models.save("small")
    expected = _save_adapter(folder, models.device)
    with serving(folder, backend, kv_cache_memory_bytes="2GiB") as server:
        checks: list[Callable[[Server], None]] = [
            _bias, _penalty, _pattern, _top_logprobs, partial(_adapter, expected=expected)
        ]  # fmt: skip
        checks *= 1 if models.is_rehearsal else 8
        with ThreadPool(len(checks)) as clients:
            clients.map(lambda check: check(server), checks)
        yield {"concurrent_requests": len(checks)}
        yield _killed_worker(server)


def _save_adapter(folder: Path, device: torch.device) -> list[float]:
    """Saves a random LoRA adapter with a model, and returns PEFT's scores of the prompt."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(lora_alpha=32, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(base.to(device), config)
    model.save_pretrained(str(folder / "adapters" / "tuned"))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder).encode(_PROMPT))
    with torch.no_grad():
        logprobs = model(tokens[None].to(device)).logits[0, :-1].log_softmax(1).cpu()
    scores: list[float] = logprobs.gather(1, tokens[1:, None])[:, 0].tolist()
    return scores


def _complete(server: Server, **fields: Any) -> Any:
    body = {"prompt": _PROMPT, "max_tokens": 40, "temperature": 0.8} | fields
    return server.call("/v1/completions", body)["choices"][0]


def _bias(server: Server) -> None:
    tokens = _complete(server, logit_bias={"300": 100}, logprobs=0)["logprobs"]["tokens"]
    require(len(set(tokens)) == 1, f"A bias of 100 gave several tokens: {tokens}")


def _penalty(server: Server) -> None:
    """Each token costs as much as its bias gave, so two that are biased alike must take turns."""
    fields = {"logit_bias": {"300": 100, "301": 100}, "frequency_penalty": 2, "temperature": 0}
    tokens = _complete(server, **fields, logprobs=0)["logprobs"]["tokens"]
    require(abs(tokens.count(tokens[0]) - 20) <= 3, f"A frequency penalty gave {tokens}")


def _pattern(server: Server) -> None:
    text = _complete(server, structured_outputs={"regex": "[a-c]{5}-[0-9]{3}"})["text"]
    require(re.fullmatch("[a-c]{5}-[0-9]{3}", text), f"{text!r} does not match its pattern.")


def _top_logprobs(server: Server) -> None:
    found = _complete(server, top_k=3, logprobs=3)["logprobs"]
    pairs = zip(found["token_logprobs"], found["top_logprobs"], strict=True)
    # Where two of the three have the same text, as parts of characters do, one is not shown.
    is_among = [own >= min(top.values()) for own, top in pairs if len(top) == 3]
    require(is_among and all(is_among), f"top_k=3 gave {found}")


def _adapter(server: Server, expected: list[float]) -> None:
    def error(**fields: str) -> float:
        found = _complete(server, echo=True, logprobs=0, **fields)["logprobs"]["token_logprobs"]
        return float(max(abs(a - b) for a, b in zip(found[1:], expected, strict=False)))

    tuned, base = error(model="tuned"), error()
    require(
        tuned < base / 4, f"The adapter is {tuned:.2g} nats from PEFT, and its base {base:.2g}."
    )


def _killed_worker(server: Server) -> Figures:
    """Kills the worker in the middle of a stream, which must then go on to its end."""
    length, count, killed_at = 2000, 0, 0.0
    body = {"prompt": _PROMPT, "max_tokens": length, "ignore_eos": True, "logprobs": 0}
    with server.open("/v1/completions", body | {"stream": True}) as response:
        for line in response:
            if line.startswith(b"data: {"):
                record = json.loads(line.removeprefix(b"data: "))
                require("error" not in record, f"The stream broke off: {record}")
                count += len((record["choices"][0]["logprobs"] or {}).get("tokens", ()))
                if not killed_at:
                    os.kill(server.worker_pid, signal.SIGKILL)
                    killed_at = time.monotonic()
    require(count == length, f"A resumed stream had {count} of its {length} tokens.")
    return {"resumed_stream_seconds": round(time.monotonic() - killed_at, 1)}
