"""Reading an image: from a URL, and as cameras and editors save it."""

import base64
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from rollserve import call_context
from rollserve.errors import RequestError
from rollserve.images import decode, source
from tests.images.families import picture, saved
from tests.support.server import wait_for

# Flat quarters, which JPEG keeps.
COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [255, 255, 255]]], np.uint8)
UPRIGHT = Image.fromarray(COLOURS).resize((96, 64), Image.Resampling.NEAREST)


def read(url, hosts, seconds=60):
    return source.read_image(url, hosts, time.monotonic() + seconds)


def on_its_side():
    (exif := Image.Exif())[0x0112] = 6
    return saved(UPRIGHT.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95)


def transparent():
    """Where it should look white, it is black and cannot be seen."""
    pixels = np.array(UPRIGHT.convert("RGBA"))
    pixels[32:, 48:] = 0
    return Image.fromarray(pixels)


@pytest.mark.parametrize(
    "data",
    [
        on_its_side(),
        saved(UPRIGHT.convert("CMYK"), "JPEG", quality=95),
        saved(UPRIGHT, "JPEG", progressive=True, quality=95),
        saved(UPRIGHT, "MPO", save_all=True, append_images=[picture(0)], quality=95),
        saved(transparent()),
        saved(transparent(), "WEBP", lossless=True),
        saved(transparent(), "GIF"),
        saved(UPRIGHT, "BMP"),
        saved(UPRIGHT, exif=b"Exif\0\0damaged"),
    ],
    ids=["EXIF", "CMYK", "progressive", "MPO", "PNG", "WebP", "GIF", "BMP", "damaged EXIF"],
)
def test_it_is_what_a_viewer_shows(data):
    image = decode.decode_image(data)
    assert (image.mode, image.size) == ("RGB", UPRIGHT.size)
    assert np.abs(np.array(image)[16::32, 24::48] - COLOURS.astype(int)).max() <= 3


def test_grey_in_16_bits_is_scaled():
    data = saved(Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)))
    assert decode.decode_image(data).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"Gulls", "Convert it"),
        (saved(picture(0))[:-500], "not a whole"),
        (saved(UPRIGHT, "EPS"), "Convert it"),
        (saved(Image.new("1", (8001, 8000))), "64,000,000 pixels"),
    ],
    ids=["text", "cut off", "PostScript", "huge"],
)
def test_a_file_that_is_refused(data, reason):
    with pytest.raises(RequestError, match=reason):
        decode.decode_image(data)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode])
def test_each_kind_of_base64(encode):
    data = bytes(range(256))
    assert read(f"data:image/png;base64,{encode(data).decode().rstrip('=')}", ()) == data


@pytest.fixture
def host():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            for _ in range(600 * (self.path == "/slow")):  # until its client has gone
                self.flush_headers()
                self.send_header("More", "soon")
                time.sleep(0.1)
            self.send_header("Location", "/picture")
            self.end_headers()
            self.wfile.write(b"picture")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_is_fetched_only_from_a_listed_host(host, tmp_path, monkeypatch):
    (file := tmp_path / "picture").write_bytes(b"picture")
    for url, hosts in (
        (f"{host.url}/picture", []),
        (host.url.replace("//", "//listed@"), ["listed"]),
        (f"file://127.0.0.1{file}", ["127.0.0.1"]),
        (str(file), ["127.0.0.1"]),
    ):
        with pytest.raises(RequestError, match=r"allowed_media_domains|no data or HTTP URL"):
            read(url, hosts)
    with pytest.raises(RequestError, match="status 302"):
        read(f"{host.url}/moved", ["127.0.0.1"])
    assert host.asked == ["/moved"]
    assert read(f"{host.url}/picture", ["127.0.0.1"]) == b"picture"
    monkeypatch.setattr(source, "MAX_IMAGE_BYTES", 6)
    with pytest.raises(RequestError, match="Send a smaller one"):
        read(f"{host.url}/picture", ["127.0.0.1"])


def test_a_host_that_never_finishes_is_cut_off_and_holds_no_parse_slot(host):
    context = call_context.CallContext(call_context.HandlerLock())
    context.is_built_in = True

    def fetch():
        call_context.current_call.set(context)
        context.acquire_lock()
        with call_context.handler_lock_released():
            read(f"{host.url}/slow", ["127.0.0.1"], seconds=2)

    with ThreadPoolExecutor() as pool:
        fetching = pool.submit(fetch)
        wait_for(lambda: host.asked)
        assert call_context._LARGE_PARSES._value == 2
        assert "was not fetched within" in str(fetching.exception(30))
    assert call_context._LARGE_PARSES._value == 2
