"""`option.quantize`, on every family."""

from statistics import median

import numpy as np
import pytest

from rollserve.backends.native import bit_widths
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.proof.error import relative_error
from tests.support import tiny
from tests.support.proving import info_for
from tests.support.stepping import greedy, make_ops, native_runner, random_prompts

PROMPTS = random_prompts([3, 40, 17], tiny.VOCAB_SIZE)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_each_family_computes_its_dequantised_weights_whatever_its_company(
    tmp_path, monkeypatch, variant
):
    monkeypatch.setattr(bit_widths, "_NARROW", 0)  # or a tiny model would have no 4-bit matrix
    folder = tiny.save(variant, tmp_path)
    exact = greedy(native_runner(folder, make_ops()), PROMPTS, 1).logits
    errors = {}
    for bits in (8, 4):
        runner = native_runner(folder, make_ops(), bits=bits)
        reference = greedy(native_runner(folder, make_ops("torch"), bits=bits), PROMPTS, 1).logits
        errors[bits] = list(map(relative_error, reference, exact))
        together = greedy(runner, PROMPTS, 5, every=1, budget=7).logits
        for prompt, logits, expected in zip(PROMPTS, together, reference, strict=True):
            # Activations have 16 bits, so they cost about 1/256 of what weights of 8 do. Families
            # differ tenfold in how much they magnify either.
            assert relative_error(logits[:1], expected) < max(errors[8]) / 50
            np.testing.assert_array_equal(logits, greedy(runner, [prompt], 5).logits[0])
    # The median, since rounding can send a token to another expert.
    assert 0 < 3 * median(errors[8]) < median(errors[4])


@pytest.mark.parametrize(
    ("properties", "bits"),
    [
        *(
            ({"quantize": name}, 8)
            for name in ("int8", "bitsandbytes8", "dynamic_int8", "SYM_INT8")
        ),
        *(({"quantize": name}, 4) for name in ("int4", "bitsandbytes4", "sym_int4")),
        ({"load_in_8bit": "True"}, 8),
        ({"load_in_4bit": "true"}, 4),
        ({"load_in_4bit": "false"}, None),
        ({"quantize": "awq"}, None),
    ],
)
def test_other_servers_names(properties, bits):
    assert Settings.parse(properties).bits == bits


@pytest.mark.parametrize(
    "properties",
    [
        {"quantize": "int8", "rolling_batch": "scheduler"},
        {"load_in_4bit": True, "disable_custom_kernels": True},
        {"quantize": "gptq"},
    ],
)
def test_a_request_that_cannot_be_honoured_is_named(tiny_llama, properties):
    info = info_for(tiny_llama, **properties)
    assert info["quantize"] is None
    assert "has no effect" in info["warnings"][0]


def test_a_format_that_we_cannot_read_is_declined_by_name(tmp_path):
    folder = tiny.save("llama", tmp_path)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "aqlm"})
    with pytest.raises(StartupError, match=r"native .* declined: .*aqlm.*or install vLLM"):
        info_for(folder, quantize="int4", rolling_batch="native", fallback=False)
