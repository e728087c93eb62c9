"""Checks that an engine sees images: that each prompt gets its own, alone and in a batch."""

import base64
import io
from dataclasses import replace

import numpy as np
from PIL import Image

from rollserve.backends.transformers.image_processor import LibraryImageProcessor
from rollserve.engine.client import EngineClient
from rollserve.engine.types import Request, TokenRules
from rollserve.images.prompt import with_images
from rollserve.loading.context import LoadContext
from rollserve.proof.record import Proof

_NUM_TOKENS = 3
# Of the distance between two images' scores: the most by which one's own may move in a batch.
_MAX_SHARE = 0.5


def prove_images(
    proof: Proof, engine: EngineClient, processor: LibraryImageProcessor, context: LoadContext
) -> None:
    """The two prompts have the same tokens, so a cache that ignored images would mix them up."""
    options = processor.options
    if processor.splits_images and context.report.backend != "vllm":
        processor.options = options | {"do_image_splitting": False}  # or it would take a minute
    try:
        requests = [_request(colour, processor, context) for colour in ("red", "blue")]
        alone = [_scores(engine, [request])[0] for request in requests]
        together = _scores(engine, requests[::-1])[::-1]
    finally:
        processor.options = options
    apart = np.abs(alone[0] - alone[1]).sum()
    moved = max(np.abs(own - again).sum() for own, again in zip(alone, together, strict=True))
    detail = "2 images together against each alone, as a share of how they differ"
    proof.require(float(moved / apart) if apart else np.inf, _MAX_SHARE, detail)


def _request(colour: str, processor: LibraryImageProcessor, context: LoadContext) -> Request:
    """Returns a question about a picture of one colour, whose answer is always "red"."""
    file = io.BytesIO()
    Image.new("RGB", (112, 112), colour).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    tokenizer = context.tokenizer
    text = f"{processor.inline} The colour of this picture is"
    prompt, images = with_images(
        text, [url], processor, context.settings, tokenizer.pretrained.encode
    )
    rules = TokenRules(allowed=tokenizer.encode_within(" red")[:1])
    return Request(prompt, _NUM_TOKENS, rules=rules, logprobs=True, images=images)


def _scores(engine: EngineClient, requests: list[Request]) -> list[np.ndarray]:
    fresh = [replace(request, id=f"{request.id}-{len(requests)}") for request in requests]
    events = list(engine.submit(*fresh))
    return [np.array([e.logprob for e in events if e.request_id == each.id]) for each in fresh]
