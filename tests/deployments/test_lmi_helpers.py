"""What LMI's own example handlers call: CSV, predictive models, and old tokenizer methods."""

import numpy as np
import pytest
import transformers

from djl_python.encode_decode import decode_csv, encode_csv
from tests.handlers.test_djl_python import request
from tests.support.encoders import EMBEDDER
from tests.support.server import Server, model_folder, refusal

PREDICTIVE = """
    import numpy as np
    from djl_python.input_parser import init_handler, prediction_handler

    @init_handler
    def load(model_dir):
        return np.loadtxt(f"{model_dir}/weights.txt")

    @prediction_handler
    def predict(features, model):
        return features @ model
"""


def test_csv():
    rows = [{"question": "a, b", "context": "1"}, {"question": 'say "c"', "context": "2"}]
    assert decode_csv(request(encode_csv(rows).encode())) == {"inputs": rows}
    numbers = decode_csv(request(b"\xef\xbb\xbf1,2\r\n3,4.5\r\n"), require_headers=False)
    np.testing.assert_array_equal(numbers, [[1, 2], [3, 4.5]])
    with pytest.raises(ValueError, match="non-numeric"):
        decode_csv(request(b"1,a"), require_headers=False)


def test_a_predictive_model_is_loaded_and_called_by_its_decorated_functions(tmp_path):
    folder = model_folder(tmp_path, "option.entryPoint=djl_python.sklearn_handler", PREDICTIVE)
    (folder / "weights.txt").write_text("2 10")
    with Server(folder) as server:
        assert server.post({"inputs": [[1, 2], [3, 4]]}).json() == {"predictions": [22, 46]}
        as_csv = {"Content-Type": "text/csv", "Accept": "text/csv"}
        assert server.http.post("/invocations", content="1,2", headers=as_csv).text == "22.0"
    (folder / "model.py").unlink()
    assert "return the model from an @init_handler" in refusal(folder)


OLD_METHODS = """
    from transformers import AutoTokenizer
    from djl_python import Output

    def handle(inputs):
        if not inputs.is_empty():
            tokenizer = AutoTokenizer.from_pretrained(inputs.get_as_json())
            calls = [
                tokenizer.encode_plus("a ferry"),
                tokenizer.encode_plus("a", "ferry", add_special_tokens=False),
                tokenizer.encode_plus("a ferry", max_length=6, pad_to_max_length=True),
                tokenizer.batch_encode_plus(["a", "a ferry"], padding=True),
                tokenizer.batch_encode_plus([("a", "ferry")]),
                tokenizer.encode_plus(["ferry", "##man"]),
                tokenizer.encode_plus([1037], None, True, "max_length", True, 4),
            ]
            return Output().add_as_json([call["input_ids"] for call in calls])
"""


def test_the_tokenizer_methods_that_transformers_5_dropped(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    cls, a, ferry, sep = tokenizer.convert_tokens_to_ids(["[CLS]", "a", "ferry", "[SEP]"])
    with Server(model_folder(tmp_path, handler=OLD_METHODS)) as server:
        assert server.post(EMBEDDER).json() == [
            [cls, a, ferry, sep],
            [a, ferry],
            [cls, a, ferry, sep, 0, 0],
            [[cls, a, sep, 0], [cls, a, ferry, sep]],
            [[cls, a, sep, ferry, sep]],
            [cls, ferry, tokenizer.convert_tokens_to_ids("##man"), sep],
            [cls, a, sep, 0],
        ]
