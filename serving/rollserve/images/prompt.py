"""Puts a request's images into its prompt, each as the run of tokens that the model expects."""

import hashlib
import time
from collections.abc import Callable, Sequence

from rollserve.config.settings import Settings
from rollserve.engine.types import ImageProcessor, PromptImage, PromptImages
from rollserve.errors import RequestError
from rollserve.images.source import FETCH_SECONDS, read_image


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
            f"The prompt should have {processor.placeholder} once for each image, which is "
            f"{len(urls)}; got {len(following)}. A chat template may take images only from the user"
        )
    files, counts, fetch_seconds = [], [], float(FETCH_SECONDS)
    for number, (url, after) in enumerate(zip(urls, following, strict=True), 1):
        try:
            deadline = time.monotonic() + fetch_seconds
            files.append(read_image(url, settings.media_hosts, deadline))
            fetch_seconds = deadline - time.monotonic()
            if sum(map(len, files)) > settings.max_request_size:
                raise RequestError("takes the images over max_request_size. Send fewer")
            expansion, count = processor.expand(files[-1])
        except RequestError as error:
            raise RequestError(f"Image {number} {error}") from None
        counts.append(count)
        expanded += expansion + after
        token_ids = encode(expanded)  # which raises as soon as the images are too many tokens
    places = [place for place, token_id in enumerate(token_ids) if token_id == processor.token_id]
    if len(places) != sum(counts):
        raise RequestError("An image's tokens were cut off. Leave the oldest images out")
    images = tuple(
        PromptImage(data, hashlib.sha256(data).digest(), places[sum(counts[:index])])
        for index, data in enumerate(files)
    )
    return token_ids, PromptImages(images, encode(text))
