"""Puts a request's images into its prompt, each as the run of tokens that the model expects."""

import hashlib
from collections.abc import Callable, Sequence

from rollserve.config.settings import Settings
from rollserve.engine.types import ImageProcessor, PromptImage, PromptImages
from rollserve.errors import RequestError
from rollserve.images.source import read_image


def with_images(
    text: str,
    urls: Sequence[str],
    processor: ImageProcessor,
    settings: Settings,
    encode: Callable[[str], list[int]],
) -> tuple[list[int], PromptImages]:
    """Returns the tokens and the images of a text that has a placeholder for each of the URLs."""
    if len(urls) > settings.max_images:
        raise RequestError(
            f"There are {len(urls)} images, and option.limit_mm_per_prompt allows "
            f"{settings.max_images}. Send fewer"
        )
    expanded, *following = text.split(processor.placeholder)
    if len(following) != len(urls):
        raise RequestError(
            f"The prompt has {processor.placeholder} {len(following)} times, for {len(urls)} "
            "images. Put images in the user's messages, and do not write that token yourself"
        )
    files, counts = [], []
    for number, (url, after) in enumerate(zip(urls, following, strict=True), 1):
        try:
            files.append(read_image(url, settings.media_hosts))
            expansion, count = processor.expand(files[-1])
        except RequestError as error:
            raise RequestError(f"Image {number} {error}") from None
        counts.append(count)
        expanded += expansion + after
        token_ids = encode(expanded)  # which raises as soon as the images are too many tokens
    places = [place for place, token_id in enumerate(token_ids) if token_id == processor.token_id]
    if len(places) != sum(counts):
        raise RequestError("An image's tokens were cut, or written as text. Shorten the prompt")
    images = tuple(
        PromptImage(data, hashlib.sha256(data).digest(), places[sum(counts[:index])])
        for index, data in enumerate(files)
    )
    return token_ids, PromptImages(images, encode(text))
