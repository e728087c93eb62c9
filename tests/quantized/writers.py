"""Quantises tiny models with each format's own library.

A writer takes the folder of a plain model and one to fill. It returns each quantised parameter as
that library dequantises it, by its name in the plain checkpoint.
"""

import importlib.metadata
import runpy
from functools import partial
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny

ROUTERS = ("gate", "router")


def _load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def _tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def _save(plain, folder, tensors, settings):
    folder.mkdir(exist_ok=True)
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_bytes((plain / "config.json").read_bytes())
    tiny.edit_json(folder / "config.json", quantization_config=settings)


def _linears(tensors):
    """Returns the modules that quantisers take: the blocks' matrices, but for their routers."""
    matrices = (n for n, t in tensors.items() if ".layers." in n and t.ndim == 2)
    modules = (name.removesuffix(".weight") for name in matrices if name.endswith(".weight"))
    return [module for module in modules if not module.endswith(ROUTERS)]


def _as_modules(tensors):
    """Returns a linear layer for each matrix, since transformers 5 has none for an expert."""
    root = torch.nn.Module()
    for name in _linears(tensors):
        *path, last = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        weight = tensors[f"{name}.weight"]
        parent.add_module(last, linear := torch.nn.Linear(*weight.shape[::-1], bias=False))
        linear.weight.data = weight.clone()
    return root


def compressed_tensors(plain, folder, schemes):
    """`schemes` has the targets of each preset."""
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    tensors = _tensors(plain)
    model = _as_modules(tensors)
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes))
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():
        arguments, weight, whole = layer.quantization_scheme.weights, layer.weight.data, None
        rows, columns = (1, 1) if layer.weight_scale.ndim < 2 else layer.weight_scale.shape
        groups = weight.view(rows, -1, columns, weight.shape[1] // columns)
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
        found = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), arguments, whole)
        for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if (own := getattr(layer, name, None)) is not None:
                own.data = values.view(own.shape).to(own.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    kept = {n: t for n, t in tensors.items() if n.removesuffix(".weight") not in layers}
    _save(plain, folder, kept | model.state_dict(), None)
    compressor.update_config(folder)
    nvfp4 = {n: _nvfp4_weight(m) for n, m in layers.items() if hasattr(m, "weight_global_scale")}
    compressor.decompress_model(model)
    return {f"{name}.weight": nvfp4.get(name, layer.weight.data) for name, layer in layers.items()}


def _nvfp4_weight(layer):
    """By the steps of the library's `decompress`, which would round the result to bf16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    shape = layer.out_features, layer.in_features
    levels = unpack_fp4_from_uint8(layer.weight_packed, *shape, torch.float32)
    scales, arguments = layer.weight_scale.float(), layer.quantization_scheme.weights
    return dequantize(levels, scales, args=arguments, global_scale=layer.weight_global_scale)


def bitsandbytes(plain, folder, **options):
    from bitsandbytes import functional, nn

    model = _load(plain, quantization_config=transformers.BitsAndBytesConfig(**options))
    model.save_pretrained(folder)
    weights = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear4bit):
            weight = layer.weight
            weights[f"{name}.weight"] = functional.dequantize_4bit(weight.data, weight.quant_state)
        elif isinstance(layer, nn.Linear8bitLt):
            weight = layer.weight
            weights[f"{name}.weight"] = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    return weights


def modelopt(plain, folder, recipe):
    from modelopt.torch import export, quantization
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def calibrate(model):
        model(torch.arange(64)[None])

    model = quantization.quantize(_load(plain), getattr(quantization, recipe), calibrate)
    export.export_hf_checkpoint(model, export_dir=folder)
    original, stored, weights = _tensors(plain), _tensors(folder), {}
    for name in (name for name in original if f"{name}_scale" in stored):
        scales = {"scale": stored[f"{name}_scale"]}
        kind = FP8QTensor
        if f"{name}_scale_2" in stored:
            kind = NVFP4QTensor
            scales |= {"double_scale": stored[f"{name}_scale_2"], "block_sizes": {-1: 16}}
        weights[name] = kind(original[name].shape, torch.float32, stored[name]).dequantize(**scales)
    return weights


def auto_round(plain, folder, layout, **options):
    from auto_round import AutoRound

    rounder = AutoRound(str(plain), iters=0, disable_opt_rtn=True, device_map="cpu", **options)
    rounder.quantize_and_save(str(out := folder.with_name("out")), format=layout)
    next(out.rglob("config.json")).parent.rename(folder)
    dequantise = _awq_weight if layout == "auto_awq" else _gptq_weight
    stored = _tensors(folder)
    modules = [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]
    return {f"{m}.weight": dequantise(stored, m, options) for m in modules}


def _awq_weight(stored, module, options):
    # By its path, as the rest of AutoAWQ does not import with transformers 5.
    path = importlib.metadata.distribution("autoawq").locate_file("awq/utils/packing_utils.py")
    codes, zeros, scales = (stored[f"{module}.{name}"] for name in ("qweight", "qzeros", "scales"))
    dequantise = runpy.run_path(path)["dequantize_gemm"]
    return dequantise(codes, zeros, scales.float(), 4, options["group_size"]).t()


def _gptq_layer(options, inputs, outputs):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    return QuantLinear(options["bits"], options["group_size"], inputs, outputs, True, g_idx=True)


def _gptq_weight(stored, module, options):
    """Takes 32 outputs at a time, as that layer fails on more outputs than inputs."""
    bits, names, rows = options["bits"], ("qweight", "qzeros", "scales"), []
    codes, zeros, scales = (stored[f"{module}.{name}"] for name in names)
    layer = _gptq_layer(options, inputs := 32 * len(codes) // bits, 32).float()
    layer.g_idx = stored.get(f"{module}.g_idx", layer.g_idx)
    for own in zip(codes.split(32, 1), zeros.split(bits, 1), scales.split(32, 1), strict=True):
        layer.load_state_dict(dict(zip(names, own, strict=True)), strict=False)
        rows.append(layer(torch.eye(inputs)).t())
    return torch.cat(rows)


def gptq_in_activation_order(plain, folder):
    """By hand, with auto-round's packing, and with the biases of zeros that AutoGPTQ writes."""
    tensors, options, weights = _tensors(plain), {"bits": 4, "group_size": 32}, {}
    for module in _linears(tensors):
        weight = tensors.pop(f"{module}.weight")
        # Layers that have the same inputs get the same order.
        torch.manual_seed(len(module.rpartition(".")[0]) + weight.shape[1])
        groups = torch.randperm(weight.shape[1]) // 32
        scales = (0.03 + 0.02 * torch.rand(len(weight), weight.shape[1] // 32)).half().float()
        zeros = torch.randint(6, 11, scales.shape)
        codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
        layer = _gptq_layer(options, *weight.shape[::-1])
        unscaled = (codes - zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1)
        layer.pack(SimpleNamespace(weight=unscaled, bias=None), scales, zeros, device="cpu")
        layer.g_idx = groups.int()
        tensors = {f"{module}.{name}": t for name, t in layer.state_dict().items()} | tensors
        weights[f"{module}.weight"] = _gptq_weight(tensors, module, options)
    _save(
        plain, folder, tensors, options | {"quant_method": "gptq", "desc_act": True, "sym": False}
    )
    return weights


def block_fp8(plain, folder, **options):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = transformers.FineGrainedFP8Config(weight_block_size=(32, 64), **options)
    quantizer, tensors, weights = SimpleNamespace(quantization_config=settings), _tensors(plain), {}
    for name in (f"{module}.weight" for module in _linears(tensors)):
        tensors |= Fp8Quantize(quantizer)._quantize_one(name, tensors[name])
        stored = tensors[name], tensors[f"{name}_scale_inv"]
        weights[name] = Fp8Dequantize(quantizer)._dequantize_one(*stored, torch.float32)
    _save(plain, folder, tensors, settings.to_dict())
    return weights


def plain_fp8(plain, folder, method, by_channel):
    """By hand, as FBGEMM and AutoFP8 quantise only on a GPU."""
    tensors, weights = _tensors(plain), {}
    for module in _linears(tensors):
        weight = tensors[f"{module}.weight"]
        scale = (weight.abs().amax(1, keepdim=True) if by_channel else weight.abs().max()) / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        tensors |= {f"{module}.weight": codes, f"{module}.weight_scale": scale}
        if not by_channel:
            tensors[f"{module}.input_scale"] = torch.tensor(0.1)
        weights[f"{module}.weight"] = codes.float() * scale
    _save(plain, folder, tensors, {"quant_method": method})
    return weights


def gpt_oss_mxfp4(plain, folder):
    """By hand, from random codes, as transformers quantises only on a GPU."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, weights = _tensors(plain), {}
    torch.manual_seed(0)
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    _save(plain, folder, tensors, {"quant_method": "mxfp4"})
    return weights


def _preset(name):
    return partial(compressed_tensors, schemes={name: ["Linear"]})


WRITERS = {
    **{
        f"compressed-tensors {name}": _preset(name)
        for name in (
            "W8A8",
            "FP8",
            "FP8_DYNAMIC",
            "FP8_BLOCK",
            "W4A16",
            "W4A16_ASYM",
            "W8A16",
            "W3A16",
            "NVFP4",
            "MXFP4",
            "MXFP8",
        )
    },
    "compressed-tensors mixed": partial(
        compressed_tensors,
        schemes={
            "W4A16": ["re:.*(q|up)_proj"],
            "W8A16": ["re:.*k_proj"],
            "FP8": ["re:.*gate_proj"],
        },
    ),
    "NF4": partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "NF4 nested": partial(
        bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "FP4": partial(bitsandbytes, load_in_4bit=True),
    "LLM.int8": partial(bitsandbytes, load_in_8bit=True),
    "ModelOpt NVFP4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "ModelOpt FP8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "AWQ": partial(auto_round, layout="auto_awq", bits=4, group_size=64, sym=False),
    "GPTQ": partial(auto_round, layout="auto_gptq", bits=4, group_size=128, sym=True),
    "GPTQ int3": partial(auto_round, layout="auto_gptq", bits=3, group_size=32, sym=False),
    "GPTQ int8": partial(auto_round, layout="auto_gptq", bits=8, group_size=-1, sym=True),
    "GPTQ activation order": gptq_in_activation_order,
    "tensor FP8": partial(plain_fp8, method="fp8", by_channel=False),
    "channel FP8": partial(plain_fp8, method="fbgemm_fp8", by_channel=True),
    "block FP8": block_fp8,
    "block FP8 with powers of two": partial(block_fp8, scale_fmt="ue8m0"),
    "MXFP4": gpt_oss_mxfp4,
}


def save(name, variant, folder, **sizes):
    """Returns the folders of a quantised tiny model, and of the same dequantised by its library."""
    plain, quantized = tiny.save(variant, folder / "plain", **sizes), folder / "quantized"
    weights = WRITERS[name](plain, quantized)
    assert weights
    tiny.byte_level_tokenizer().save_pretrained(quantized)
    stored = _tensors(quantized)  # in which a library may have rounded the other tensors
    tensors = {n: weights.get(n, stored.get(n)).float().contiguous() for n in _tensors(plain)}
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    return quantized, plain
