"""Runs the models that do not generate: embedders, classifiers and transformers' pipelines."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from rollserve.backends.detach import detach_from_files
from rollserve.backends.transformers import pipeline_inputs
from rollserve.errors import RequestError, StartupError, some
from rollserve.files import read_json
from rollserve.weights.checkpoint import Checkpoint

EMBEDDING = "text-embedding"
AUTO_CLASSES = {
    EMBEDDING: "AutoModel",
    "text-classification": "AutoModelForSequenceClassification",
    "zero-shot-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "fill-mask": "AutoModelForMaskedLM",
    "question-answering": "AutoModelForQuestionAnswering",
}
# The tokens in one pass, with padding. A CPU gains nothing by more, and new requests wait for it.
_MAX_TOKENS = {"cpu": 1024, "cuda": 8192}
_CHARS_PER_TOKEN = 16  # a first guess, above that of nearly all text
_MAX_CHARS = 1 << 20

Encoding = dict[str, list[int]]
# Each takes [tokens, width], without padding.
_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda rows: rows[0],
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.amax(0),
    "lasttoken": lambda rows: rows[-1],
}


class TransformersTask:
    """A loaded model for one task, with its tokenizer and any pooling or pipeline."""

    def __init__(
        self, name: str, task: str, model: Any, tokenizer: Any, folder: Path, pooling: str
    ) -> None:
        """`pooling` is for an embedder whose files name none."""
        self.name, self.task, self.model, self.tokenizer = name, task, model, tokenizer
        self.max_rows = 1  # until padded batches are proved
        self.max_tokens = _MAX_TOKENS.get(model.device.type, _MAX_TOKENS["cuda"])
        self.width = 0  # of an embedding
        self.before_forward: Callable[[], None] = lambda: None
        model.register_forward_pre_hook(lambda *_: self.before_forward())
        self.pipeline = None
        tokenizer.padding_side = "right"  # which leaves each token its position
        positions = getattr(model.config, "max_position_embeddings", None) or 2048
        self.max_length: int = min(tokenizer.model_max_length, positions)
        self._lowercases = False
        if task == EMBEDDING:
            self._pool, self._pools_prompts = _pooling(folder, pooling)
            own = _optional_json(folder / "sentence_bert_config.json")
            self.max_length = own.get("max_seq_length") or self.max_length
            self._lowercases = bool(own.get("do_lower_case"))
            shared = _optional_json(folder / "config_sentence_transformers.json")
            self._prompts: dict[str, str] = shared.get("prompts") or {}
            self._default_prompt_name: str | None = shared.get("default_prompt_name")
            self.width = getattr(model.config.get_text_config(), "hidden_size", 0)
        else:
            tokenizer.model_max_length = self.max_length
            self.pipeline = transformers.pipeline(
                task, model, tokenizer=tokenizer, device=model.device
            )

    @property
    def labels(self) -> list[str]:
        """A classifier's labels, in the order of its scores."""
        return [label for _, label in sorted(self.model.config.id2label.items())]

    def prompted(self, item: str | list[int], prompt_name: str | None) -> str | list[int]:
        """Prefixes an input with its sentence-transformers prompt: that named, or the default."""
        name = prompt_name or self._default_prompt_name
        if not name or (isinstance(item, list) and not prompt_name):
            return item
        if name not in self._prompts or isinstance(item, list):
            known = some(self._prompts) or "none"
            raise RequestError(f"prompt_name needs a text, and one of the model's prompts: {known}")
        if self._prompts[name] and not self._pools_prompts:
            raise RequestError(
                f"The prompt {name!r} must be left out of the pooling, and cannot be"
            )
        return self._prompts[name] + item

    def tokenize(
        self, item: str | tuple[str, str] | list[int], truncate: bool, limit: int | None = None
    ) -> Encoding:
        """Encodes a text, a pair or token ids. Unless `truncate`, too long an input is an error."""
        limit = min(limit or self.max_length, self.max_length)
        if isinstance(item, list):
            if not item or not all(0 <= token_id < len(self.tokenizer) for token_id in item):
                raise RequestError(f"An input needs token ids from 0 to {len(self.tokenizer) - 1}")
            encoding = {"input_ids": item[: limit if truncate else None]}
        else:
            texts = (
                self._bounded_text(text, limit)
                for text in ([item] if isinstance(item, str) else item)
            )
            cut = {"truncation": True, "max_length": limit} if truncate else {}
            encoding = dict(
                self.tokenizer(*texts, return_attention_mask=False, verbose=False, **cut)
            )
        if len(encoding["input_ids"]) > limit:
            raise RequestError(
                f"An input has more than the model's {limit} tokens. Shorten or truncate it"
            )
        return encoding

    def _bounded_text(self, text: str, limit: int) -> str:
        """Returns the text, or a part that is sure to exceed `limit`, to bound the tokenizing."""
        size, keeps_end = limit * _CHARS_PER_TOKEN, self.tokenizer.truncation_side == "left"
        most = max(size, _MAX_CHARS)
        while size < len(text):
            if size > most:  # tokenizing takes some fifty bytes for each character
                raise RequestError(
                    f"An input has {len(text)} characters, with few tokens among the first "
                    f"{size // 2}. Shorten it"
                )
            part = text[-size:] if keeps_end else text[:size]
            if len(self.tokenizer(part, verbose=False)["input_ids"]) > 2 * limit + 16:
                text = part
            size *= 2
        return text.lower() if self._lowercases else text

    def embed(self, items: Sequence[Encoding]) -> list[list[float]]:
        return [self._pool(rows).tolist() for rows in self.forward(items)]

    def rank(
        self, items: Sequence[Encoding], raw_scores: bool = False, as_configured: bool = False
    ) -> list[list[float]]:
        """Returns a classifier's scores for each item, as probabilities unless `raw_scores`.

        With `as_configured`, any activation that the config asks for comes first, as in vLLM.
        """
        scores = self.forward(items)
        if not raw_scores:
            activation = as_configured and _configured_activation(self.model.config)
            scores = list(map(activation or _probabilities, scores))
        return [row.tolist() for row in scores]

    def measure(self, item: Any, parameters: dict[str, Any]) -> tuple[int, int]:
        """Estimates the tokens that a pipeline's input takes, and the bytes of its result."""
        mask = self.tokenizer.special_tokens_map.get("mask_token", "")
        return pipeline_inputs.measure(self.task, item, parameters, self.max_length, mask)

    def predict(self, items: Sequence[Any], **parameters: Any) -> list[Any]:
        """Runs the pipeline, and returns one result for each item."""
        assert self.pipeline
        if parameters.pop("return_all_scores", False):  # which transformers 5 ignores
            parameters["top_k"] = None
        if parameters.get("max_length"):
            parameters["max_length"] = min(parameters["max_length"], self.max_length)
        if self.task == "text-classification" and not parameters.get("truncation"):
            for text in (item for item in items if isinstance(item, str)):
                self.tokenize(text, truncate=False)
        # From a generator, every pipeline gives a result for each item, even if there is only one.
        # Where one item makes many rows, each may be of the full length.
        longest = min(self.max_length, max(self.measure(item, parameters)[0] for item in items))
        rows = max(1, min(self.max_rows, self.max_tokens // longest))
        return list(self.pipeline((item for item in items), batch_size=rows, **parameters))

    @torch.no_grad()
    def forward(self, items: Sequence[Encoding]) -> list[Tensor]:
        """Returns the model's first output for each item, without padding."""
        outputs = {}
        for indices in self._passes([len(item["input_ids"]) for item in items]):
            rows = [self._with_types(items[index]) for index in indices]
            batch = self.tokenizer.pad(
                rows, padding=len(rows) > 1, return_tensors="pt", verbose=False
            )
            results = self.model(**batch.to(self.model.device))[0].float().cpu()
            by_token = self.task not in ("text-classification", "zero-shot-classification")
            for index, result in zip(indices, results, strict=True):
                outputs[index] = result[: len(items[index]["input_ids"])] if by_token else result
        return [outputs[index] for index in range(len(items))]

    def _with_types(self, item: Encoding) -> Encoding:
        wanted = "token_type_ids" in self.tokenizer.model_input_names
        return {"token_type_ids": [0] * len(item["input_ids"]), **item} if wanted else item

    def _passes(self, lengths: list[int]) -> Iterator[list[int]]:
        """Yields the indices of the items in each forward pass, grouping similar lengths."""
        waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        while waiting:
            count = max(1, min(self.max_rows, self.max_tokens // lengths[waiting[0]]))
            yield waiting[:count]
            del waiting[:count]


def load_for_task(
    checkpoint: Checkpoint, task: str, dtype: torch.dtype, device: torch.device, trusted: bool
) -> Any:
    """Loads a checkpoint into the task's Auto class, and refuses it if tensors are missing."""
    transformers.utils.logging.disable_progress_bar()
    model, found = getattr(transformers, AUTO_CLASSES[task]).from_pretrained(
        checkpoint.folder, dtype=dtype, trust_remote_code=trusted, output_loading_info=True
    )
    missing = found["missing_keys"]
    if task == EMBEDDING:  # which never reads BERT's pooler
        missing = [key for key in missing if "pooler." not in key]
    if missing:
        raise StartupError(
            f"The checkpoint lacks {some(missing)}, which {task} needs. Check option.task."
        )
    detach_from_files(model.to(device))
    return model.eval()


def _optional_json(path: Path) -> dict[str, Any]:
    return dict(read_json(path)) if path.exists() else {}


def _pooling(folder: Path, mode: str) -> tuple[Callable[[Tensor], Tensor], bool]:
    """Returns the pooling function, and whether it covers a prompt's tokens.

    sentence-transformers' files say which. Without them it is `mode`.
    """
    includes_prompt = True
    path = folder / "modules.json"
    listed = read_json(path, list) if path.exists() else []
    for module in listed:
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = read_json(folder / module["path"] / "config.json")
            chosen = (
                key for key, value in config.items() if key.startswith("pooling_mode_") and value
            )
            names = (
                key.removeprefix("pooling_mode_").removesuffix("s").removesuffix("_token")
                for key in chosen
            )
            mode = str(config.get("pooling_mode") or " and ".join(names))
            includes_prompt = config.get("include_prompt", True)
        elif kind not in ("Transformer", "Normalize"):
            raise StartupError(
                f"The model has a {kind} module, which is not supported. Serve it by a model.py."
            )
    if mode not in _POOLINGS:
        raise StartupError(
            f"The model pools by {mode}, which is not supported. Serve it by a model.py."
        )
    return _POOLINGS[mode], includes_prompt


def _probabilities(logits: torch.Tensor) -> torch.Tensor:
    return logits.sigmoid() if len(logits) == 1 else logits.softmax(0)


def _configured_activation(config: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """Returns what a classifier's `problem_type` implies, or what a cross-encoder names."""
    by_problem: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
        "regression": torch.nn.Identity(),
        "single_label_classification": _probabilities,
        "multi_label_classification": torch.sigmoid,
    }
    name = getattr(config, "sentence_transformers", {}).get("activation_fn")
    name = name or getattr(config, "sbert_ce_default_activation_function", None)
    named = name and getattr(torch.nn, name.rpartition(".")[2])()
    return by_problem.get(config.problem_type, named or None)
