"""Loads a checkpoint's tokenizer and its chat template."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from rollserve.backends.native.families import reference_config_of
from rollserve.backends.reference_config import ReferenceConfig
from rollserve.backends.transformers.loading import library_config
from rollserve.config.settings import Settings
from rollserve.engine.tokenizer import Tokenizer
from rollserve.errors import StartupError, describe
from rollserve.files import read_json
from rollserve.weights.checkpoint import Checkpoint


def load_tokenizer(checkpoint: Checkpoint, settings: Settings) -> Tokenizer:
    """Loads the tokenizer by AutoTokenizer, or raises StartupError with the remedy."""
    folder, remedy = checkpoint.folder, "Save the model's tokenizer there with save_pretrained()."
    # Given no config, transformers would read it, and stop at one that needs remote code.
    config = transformers.PretrainedConfig()
    if checkpoint.quantized_by != "gguf":  # whose rules a model type's own class would replace
        with suppress(Exception):
            config = library_config(ReferenceConfig(reference_config_of(checkpoint.config).config))
    try:
        pretrained = transformers.AutoTokenizer.from_pretrained(
            folder,
            config=config,
            trust_remote_code=settings.trust_remote_code,
            **_options(checkpoint),
        )
        pretrained.chat_template = pretrained.chat_template or _other_template(folder)
        _keep_saved_pre_tokenizer(pretrained, folder / "tokenizer.json")
        tokenizer = Tokenizer(pretrained)
    except Exception as error:
        if "trust_remote_code" in str(error):
            remedy = "To run the checkpoint's own tokenizer, set option.trust_remote_code=true."
        elif "mistral_format" in str(error):
            remedy = "A tekken.json without a tokenizer.json needs transformers 5. Upgrade to it."
        raise StartupError(
            f"Cannot load a tokenizer from {folder}: {describe(error)}\n{remedy}"
        ) from None
    # transformers 5 makes up an empty tokenizer where it finds no files.
    if len(pretrained) <= len(tokenizer.special_ids) + 1:
        raise StartupError(f"There is no tokenizer in {folder}. {remedy}")
    return tokenizer


def describe_tokenizer(tokenizer: Tokenizer) -> str:
    return f"{type(tokenizer.pretrained).__name__}, {len(tokenizer.pretrained)} tokens"


def _options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the arguments that AutoTokenizer needs where a folder's files are incomplete."""
    names = {file.name for file in checkpoint.folder.glob("t*ken*")}
    # Models with one of these files alone were trained with a BOS, which transformers 5 leaves out.
    if names == {"tokenizer.model"}:
        is_mistral = checkpoint.config.get("model_type") in ("mistral", "mixtral")
        if is_mistral and transformers.__version__.startswith("4."):
            return {"tokenizer_type": "llama"}  # and not mistral-common's, for the reason below
        return {"add_bos_token": True}
    if "tekken.json" not in names:
        return {}
    # Otherwise transformers would wrap mistral-common, which has neither a chat template nor the
    # vocabulary that a grammar needs.
    options: dict[str, Any] = {"mistral_format": False}
    if "tokenizer_config.json" not in names:
        options |= {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    return options


def _keep_saved_pre_tokenizer(pretrained: Any, file: Path) -> None:
    """Undoes transformers 5's GPT2Tokenizer, which splits words as GPT-2 does, whatever was saved.

    Many models name that class, and some were trained with other rules, such as SmolLM2 for digits.
    """
    if type(pretrained).__name__ == "GPT2Tokenizer" and pretrained.is_fast and file.exists():
        saved = tokenizers.Tokenizer.from_file(str(file))
        pretrained.backend_tokenizer.pre_tokenizer = saved.pre_tokenizer


def _other_template(folder: Path) -> str | None:
    """Returns a chat template that AutoTokenizer does not find: a processor's, or tekken's."""
    from_processor, tekken = folder / "chat_template.json", folder / "tekken.json"
    if from_processor.exists():
        return str(read_json(from_processor).get("chat_template") or "") or None
    if tekken.exists():
        from mistral_common.integrations.chat_templates import chat_templates  # slow to import

        return str(chat_templates.convert_tokenizer_to_chat_template(tekken))
    return None


def read_chat_template(setting: str, model_dir: Path) -> str:
    """Returns the template that `option.chat_template` holds, or that is in the file it names."""
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return (model_dir / setting).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(
            f"option.chat_template is neither Jinja nor a UTF-8 file that can be read: {error}."
        ) from None
