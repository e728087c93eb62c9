"""Decodes an image file into the picture that a viewer would show."""

import io
from contextlib import suppress

from PIL import Image, ImageOps

from rollserve.errors import RequestError

MAX_PIXELS = 64_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # some others would run an outside program


def decode_image(data: bytes) -> Image.Image:
    """Returns it upright and in RGB, on white where it is transparent. It is the first frame."""
    too_large = RequestError(f"has over {MAX_PIXELS:,} pixels. Send a smaller one")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height <= MAX_PIXELS:
            return _as_shown(image)
    except Image.DecompressionBombError:
        pass
    except Exception:  # a decoder may raise anything
        raise RequestError("is not a whole JPEG, PNG, WebP, GIF or BMP file. Convert it") from None
    raise too_large


def _as_shown(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(Exception):  # a viewer shows a picture whose EXIF is damaged
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = image.point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
