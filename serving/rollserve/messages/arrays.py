"""NumPy arrays as DJL's NDList, and as .npz."""

import io
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_VERSION = 3


def to_nd_list(np_list: Iterable[Any]) -> bytearray:
    """An NDList is big-endian, but for the arrays' own data."""
    arrays = [np.asarray(array) for array in np_list]
    data = bytearray(struct.pack(">i", len(arrays)))
    for array in arrays:
        if array.dtype.kind not in "biuf":
            raise TypeError(f"an NDList holds numbers, not {array.dtype}")
        data += _text("NDAR") + struct.pack(">i?", _VERSION, False)  # it has no name
        data += _text("default") + _text(array.dtype.name.upper())
        data += struct.pack(f">i{array.ndim}qi", array.ndim, *array.shape, array.ndim)
        data += b"\0?" * array.ndim + b"<" + struct.pack(">i", array.nbytes)  # `?`: an unnamed axis
        data += array.astype(array.dtype.newbyteorder("<")).tobytes()
    return data


def from_nd_list(encoded: bytes | bytearray) -> list[NDArray[Any]]:
    """Reads an .npz or an .npy too, but never a pickle."""
    stream = io.BytesIO(encoded)
    try:
        if encoded.startswith(b"PK"):
            return [np.asarray(array) for array in np.load(stream).values()]
        if encoded.startswith(b"\x93NUMPY"):
            return [np.load(stream)]
        return [_read_array(stream) for _ in range(*_read(stream, "i"))]
    except Exception as error:  # zipfile and NumPy have a dozen kinds between them
        raise ValueError(f"the data is not a whole NDList, .npz or .npy: {error}") from None


def to_npz(np_list: Iterable[Any]) -> bytes:
    np.savez(stream := io.BytesIO(), *np_list)
    return stream.getvalue()


def _read_array(stream: io.BytesIO) -> NDArray[Any]:
    if _read_text(stream) != "NDAR":
        raise ValueError("an array does not begin with NDAR")
    version, is_named = _read(stream, "i?")
    if is_named:
        _read_text(stream)
    _read_text(stream)  # its sparse format
    dtype = np.dtype(_read_text(stream).lower().replace("boolean", "bool"))
    shape = [_read(stream, "q")[0] for _ in range(*_read(stream, "i"))]
    stream.read(2 * _read(stream, "i")[0])
    little = version >= _VERSION and stream.read(1) != b">"
    data = stream.read(*_read(stream, "i"))
    return (
        np.frombuffer(data, dtype.newbyteorder("<" if little else ">")).astype(dtype).reshape(shape)
    )


def _read(stream: io.BytesIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f">{layout}", stream.read(struct.calcsize(f">{layout}")))


def _read_text(stream: io.BytesIO) -> str:
    return stream.read(*_read(stream, "H")).decode()


def _text(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode()
