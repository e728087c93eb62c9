import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve import framing
from rollserve.sagemaker import records

RECORDS = st.lists(st.fixed_dictionaries({"text": st.text()}), min_size=1, max_size=4)


def cut(data, places):
    edges = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [{"PayloadPart": {"Bytes": data[start:end]}} for start, end in pairwise(edges)]


@given(RECORDS, st.lists(st.integers(0)), st.sampled_from(["lines", "unended", "crlf", "sse"]))
def test_any_cut_gives_the_same_records(sent, places, form):
    data = b"".join(
        framing.frame(r, framing.SSE if form == "sse" else framing.JSON_LINES) for r in sent
    )
    data = {
        "unended": data.rstrip(),
        "crlf": data.replace(b"\n", b"\r\n"),
        "sse": b": keep alive\n\nevent: token\n" + data + b"data: [DONE]\n\n",
    }.get(form, data)
    assert list(records({"Body": cut(data, places)})) == sent


@given(RECORDS, st.lists(st.integers(0)))
def test_an_indented_document_is_one_record(document, places):
    assert list(records(cut(json.dumps(document, indent=2).encode(), places))) == [document]


def test_a_record_comes_before_the_next_part_is_read_and_a_torn_one_raises():
    chunks = iter([b'{"a": 1}\n{"b"', b": 2"])
    stream = records(chunks)
    assert next(stream) == {"a": 1}
    assert chunks.__length_hint__() == 1
    with pytest.raises(json.JSONDecodeError):
        next(stream)
