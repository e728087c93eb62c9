"""The helpers that users' files import."""

import io
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from djl_python import Input, Output, test_model
from djl_python.encode_decode import decode, encode
from djl_python.np_util import from_nd_list, to_nd_list
from djl_python.streaming_utils import StreamingUtils
from tests.support import tiny


def request(data, content_type=None):
    inputs = Input()
    inputs.properties = {"content-type": content_type} if content_type else {}
    inputs.content.add("data", data)
    return inputs


@given(
    st.lists(
        arrays.arrays(
            arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.boolean_dtypes(),
            arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
        ),
        max_size=3,
    )
)
def test_arrays_come_back_as_they_went(sent):
    for output in (Output().add_as_numpy(sent), Output().add_as_npz(sent)):
        received = test_model.extract_output_as_numpy(output)
        assert [(a.shape, a.dtype.name) for a in received] == [
            (a.shape, a.dtype.name) for a in sent
        ]
        for ours, theirs in zip(received, sent, strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_an_ndlist_byte_for_byte():
    expected = b"\0\0\0\1" b"\0\4NDAR" b"\0\0\0\3" b"\0" b"\0\7default" b"\0\5INT32"  # fmt: skip
    expected += struct.pack(">iqi", 1, 2, 1) + b"\0?<\0\0\0\x08" + b"\7\0\0\0\x09\0\0\0"
    assert to_nd_list([np.array([7, 9], np.int32)]) == expected
    for length in range(len(expected)):
        with pytest.raises(ValueError, match="not a whole NDList"):
            from_nd_list(expected[:length])


def test_a_pickle_is_never_opened():
    np.save(file := io.BytesIO(), np.array([{}], object))
    with pytest.raises(ValueError, match="pickle"):
        from_nd_list(file.getvalue())


@pytest.mark.parametrize(
    ("content_type", "data", "expected"),
    [
        (None, b"", {"inputs": ""}),
        (None, b'{"a": 1}', {"a": 1}),
        ("Application/JSON; charset=utf-8", b"\xef\xbb\xbf[1]", [1]),
        ("text/plain", "é".encode(), {"inputs": ["é"]}),
        ("text/csv", b'\xef\xbb\xbfinputs\r\n"a,\nb"\r\n\r\nc\r\n', {"inputs": ["a,\nb", "c"]}),
        ("text/csv", b"question,context\nq,c", {"inputs": [{"question": "q", "context": "c"}]}),
        ("application/x-www-form-urlencoded", b"a b", {"inputs": "a b"}),
        ("audio/wav", b"\0", {"inputs": b"\0"}),
    ],
)
def test_decode(content_type, data, expected):
    assert decode(request(data), content_type) == expected


def test_images_tensors_and_bare_csv():
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "png")
    assert decode(request(file.getvalue()), "image/png")["inputs"].size == (3, 2)
    assert request(file.getvalue(), "image/png").get_data().size == (3, 2)
    assert test_model.create_npz_request([np.arange(2)]).get_data()[0].tolist() == [0, 1]
    assert decode(request(b"1,2"), "text/csv", require_csv_headers=False) == {
        "inputs": [["1", "2"]]
    }
    with pytest.raises(ValueError, match="needs a header row"):
        decode(request(b"1,2"), "text/csv")
    with pytest.raises(ValueError, match="row 2 has more fields"):
        decode(request(b"inputs\nAye\nWell, no"), "text/csv")


@pytest.mark.parametrize(
    ("accept", "prediction", "content_type", "body"),
    [
        ("*/*", [1], "application/json", b"[\n  1\n]"),
        ("text/plain", "é", "text/plain", "é".encode()),
        ("text/plain", [1], "application/json", b"[\n  1\n]"),
        ("text/csv", [{"a": 1, "b": "x,y"}], "text/csv", b'a,b\r\n1,"x,y"\r\n'),
        ("tensor/ndlist", [np.ones(1)], "tensor/ndlist", to_nd_list([np.ones(1)])),
    ],
)
def test_encode(accept, prediction, content_type, body):
    encode(output := Output(), prediction, accept)
    assert (output.get_property("Content-Type"), output.read()) == (content_type, body)


def test_a_users_own_unit_tests(tmp_path):
    (tmp_path / "serving.properties").write_text("option.suffix=!")
    (tmp_path / "body.json").write_text('"file"')

    def handle(inputs):
        output, suffix = Output(), inputs.get_property("suffix") or ""
        for index, item in enumerate([] if inputs.is_empty() else inputs.get_batches()):
            output.add(item.get_data() + suffix, batch_index=index)
        return output

    handler = test_model.TestHandler(SimpleNamespace(handle=handle), tmp_path)
    for inputs, expected in (
        (test_model.create_text_request("text"), "text"),
        (test_model.create_json_request('"json"'), "json"),
        (test_model.create_request([f"data={tmp_path}/body.json"], ["suffix=?"]), "file?"),
    ):
        assert test_model.extract_output_as_string(handler.inference(inputs)) == expected
    assert handler.inference_batch(["a", "b"]).content.get_values() == [b"a!", b"b!"]
    assert handler.inference_rolling_batch(["a", "b"]) == {0: "a!", 1: "b!"}
    record = Output.binary_encode({"data": "é", "last": True})
    assert record == b"\0\2\0\0\0\4data\0\0\0\2\xc3\xa9\0\0\0\4last\0\0\0\4True"
    assert test_model.decode_encoded_output_binary(record) == {"data": "é", "last": "True"}


def test_streaming_from_a_model_of_ones_own(tiny_llama):
    oracle, prompts = tiny.Oracle(tiny_llama), ["The ferry left the harbour", "Gulls"]
    stream = StreamingUtils.get_stream_generator("Accelerate")
    steps = list(stream(oracle.model, oracle.tokenizer, prompts, "cpu", max_new_tokens=12))
    assert len(steps) >= 12
    assert list(map("".join, zip(*steps, strict=True))) == [oracle.text(p, 12) for p in prompts]
    steps = StreamingUtils.use_hf_default_streamer(oracle.model, oracle.tokenizer, ["Gulls"])
    assert "".join(text for (text,) in steps) == "Gulls" + oracle.text("Gulls", 50)
    with pytest.raises(ValueError, match="wombat"):
        list(stream(oracle.model, oracle.tokenizer, prompts, wombat=1))
