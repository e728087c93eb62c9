"""Tells which task a checkpoint is for, such as generation, embedding or classification."""

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from rollserve.backends.transformers.tasks import AUTO_CLASSES, EMBEDDING
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.report import GENERATION
from rollserve.weights.checkpoint import Checkpoint

_ALIASES = {
    **dict.fromkeys(("text2text-generation", "conversational", "generate"), GENERATION),
    "image-text-to-text": GENERATION,
    **dict.fromkeys(("summarization", "translation"), GENERATION),
    **dict.fromkeys(("feature-extraction", "sentence-similarity", "embed", "embedding"), EMBEDDING),
    **dict.fromkeys(
        ("sentiment-analysis", "text-ranking", "classify", "score"), "text-classification"
    ),
    "ner": "token-classification",
}
_BY_HEAD = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
}


def task_of(checkpoint: Checkpoint, settings: Settings) -> str:
    """Returns the task that the settings name, or else the one that the checkpoint implies."""
    if settings.convert in ("embed", "classify"):
        return _ALIASES[settings.convert]
    if settings.task:
        name = settings.task.replace("_", "-")
        task = _ALIASES.get("translation" if name.startswith("translation") else name, name)
        if task != GENERATION and task not in AUTO_CLASSES:
            raise StartupError(
                f"option.task={settings.task} is not supported. Use one of {GENERATION}, "
                f"{', '.join(AUTO_CLASSES)}; or serve it by a model.py."
            )
        return task
    if settings.runner == "generate":
        return GENERATION
    task = _implied_task(checkpoint)
    is_converted = settings.runner == "pooling" and task in (GENERATION, "fill-mask")
    return EMBEDDING if is_converted else task


def default_pooling(checkpoint: Checkpoint, settings: Settings) -> str:
    """Returns how to pool an embedder that has no sentence-transformers files to say so.

    LMI takes the mean. vLLM takes an encoder's first token, and a decoder's last.
    """
    if not (
        settings.profile == "vllm" or settings.runner == "pooling" or settings.convert == "embed"
    ):
        return "mean"
    return "cls" if _is_an_encoder(checkpoint) else "lasttoken"


def _implied_task(checkpoint: Checkpoint) -> str:
    name = str(next(iter(checkpoint.config.get("architectures") or ()), ""))
    for head, task in _BY_HEAD.items():
        if name.endswith(head):
            return task
    if (checkpoint.folder / "modules.json").exists():
        return EMBEDDING
    if name.endswith("ForMaskedLM"):
        return "fill-mask"
    # A decoder that was saved without its head generates all the same, by its tied embedding.
    is_headless = name.endswith("Model") and "LMHead" not in name
    return EMBEDDING if is_headless and _is_an_encoder(checkpoint) else GENERATION


def _is_an_encoder(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    decodes = config.get("is_decoder") or config.get("is_encoder_decoder")
    return config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes
