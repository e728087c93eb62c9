"""A PEFT output folder is the model, however it is deployed. peft is the oracle."""

import json
import os
import shutil
import signal
from copy import deepcopy

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from rollserve.errors import StartupError
from tests.support import remote, tiny
from tests.support.adapters import save_adapter
from tests.support.crowd import assert_answers_as
from tests.support.proving import engine_for, info_for, tokens_of
from tests.support.server import Server, model_folder, refusal, run

PROMPT = tiny.TEXT[:60]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice on tied weights


def train(model, config, folder):
    """Saves an adapter whose every trainable weight has moved, and returns the adapted model."""
    torch.manual_seed(0)  # peft draws its first weights from this
    model = peft.get_peft_model(model, config)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return model.eval()


def fine_tuned(base, config, folder):
    oracle = tiny.Oracle(base)
    untouched = oracle.tokens(PROMPT, 12)
    train(tiny.Oracle(base).model, config, folder)
    oracle.model = peft.PeftModel.from_pretrained(oracle.model, folder)
    assert oracle.tokens(PROMPT, 12) != untouched
    return oracle


def test_an_adapter_whose_base_is_named(tmp_path):
    base = tiny.save("llama", tmp_path / "base", torch.bfloat16)
    oracle = save_adapter(base, adapter := tmp_path / "adapter")
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path="/where/it/was/trained")
    with Server(adapter, env={"HF_MODEL_ID": str(base), "OPTION_DTYPE": "fp32"}) as server:
        assert_answers_as(server, oracle)
        assert (server.info["adapter"], server.info["folder"]) == (str(adapter), str(base))
        assert "merged" not in server.info["prepared"]
    result = run("check", adapter, "--json")
    (error,) = (f for f in json.loads(result.stdout)["findings"] if f["status"] == "error")
    assert "/where/it/was/trained" in error["message"]
    assert "HF_MODEL_ID set to the base model" in error["message"]


def test_an_adapter_is_merged_once_and_leaves_nothing_behind(tiny_llama, tmp_path):
    config = peft.LoraConfig(use_dora=True, target_modules="all-linear", task_type="CAUSAL_LM")
    oracle = fine_tuned(tiny_llama, config, tmp_path)
    with Server(tmp_path) as server:
        assert_answers_as(server, oracle)
        os.kill(server.worker_pid, signal.SIGKILL)
        assert_answers_as(server, oracle)
        assert server.log.count("Merging the adapter") == 1
        merged = server.info["prepared"]["merged"]
    assert not os.path.exists(merged)  # noqa: PTH110


@pytest.mark.parametrize("backend", ["native", "scheduler"])
def test_an_adapter_beside_its_bases_weights(folder, tiny_llama, backend):
    oracle = save_adapter(tiny_llama, folder)
    assert tokens_of(folder, PROMPT, 12, rolling_batch=backend) == oracle.tokens(PROMPT, 12)


def test_an_adapter_that_the_model_id_names(tiny_llama, tmp_path):
    oracle = save_adapter(tiny_llama, adapter := tmp_path / "adapter")
    shutil.copy(tiny_llama / "config.json", adapter)  # as axolotl does
    assert tokens_of(tmp_path, PROMPT, 12, model_id="adapter") == oracle.tokens(PROMPT, 12)
    save_adapter(tiny_llama, tmp_path)
    with pytest.raises(StartupError, match=r"Both .* hold an adapter"):
        info_for(tmp_path, model_id="adapter")


LORA = {"target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"}
KINDS = {
    "a trained head and norm": peft.LoraConfig(**LORA, modules_to_save=["lm_head", "norm"]),
    "the embedding": peft.LoraConfig(target_modules=["embed_tokens"], task_type="CAUSAL_LM"),
    "the head": peft.LoraConfig(target_modules=["lm_head"]),
    "biases": peft.LoraConfig(**LORA, bias="all"),
    "PiSSA": peft.LoraConfig(**LORA, init_lora_weights="pissa"),
    "IA3": peft.IA3Config(
        target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]
    ),
    "LoHa": peft.LoHaConfig(target_modules=["q_proj", "up_proj"], alpha=64),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_cannot_be_applied_in_the_batch_is_merged(tmp_path, kind):
    base = tiny.save("llama-biased", tmp_path / "base", torch.bfloat16)  # whose head is tied
    oracle = fine_tuned(base, deepcopy(KINDS[kind]), tmp_path / "adapter")
    assert tokens_of(tmp_path / "adapter", PROMPT, 12, dtype="fp32") == oracle.tokens(PROMPT, 12)


def test_a_fine_tune_with_tokens_and_a_template_of_its_own(tiny_llama, tmp_path):
    oracle = tiny.Oracle(tiny_llama)
    oracle.tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    oracle.tokenizer.chat_template = "{{ messages[0].content }}<|end|>Aye"
    oracle.tokenizer.save_pretrained(tmp_path)
    oracle.model.resize_token_embeddings(tiny.VOCAB_SIZE + 8)
    oracle.model = train(oracle.model, peft.LoraConfig(**LORA), tmp_path)
    messages = [{"role": "user", "content": "Gulls"}]
    assert tiny.VOCAB_SIZE in (prompt := oracle.chat_prompt(messages))
    with Server(tmp_path) as server:
        body = {"messages": messages, "temperature": 0, "max_tokens": 12}
        (choice,) = server.post(body, "/v1/chat/completions").json()["choices"]
    assert choice["message"]["content"] == oracle.text(prompt, 12)


def test_named_adapters_go_on_top_of_the_fine_tune(tiny_llama, tmp_path):
    oracle = save_adapter(tiny_llama, tmp_path)
    with engine_for(tmp_path, enable_lora=True) as (started, info):
        assert (started.model_info.adapter, "merged" in info["prepared"]) == (None, True)
    assert tokens_of(tmp_path, PROMPT, 12, enable_lora=True) == oracle.tokens(PROMPT, 12)


def test_a_handlers_own_pipeline_is_the_fine_tune(tiny_llama, tmp_path):
    oracle = save_adapter(tiny_llama, tmp_path)
    handler = """
        import torch
        from djl_python import Output, huggingface

        service = huggingface.HuggingFaceService()

        def handle(inputs):
            if inputs.is_empty():
                return service.initialize(inputs.get_properties())
            return Output().add(service.model(torch.tensor([[5, 6]])).logits[0].tolist())
    """
    with Server(model_folder(tmp_path, "option.rolling_batch=disable", handler)) as server:
        np.testing.assert_allclose(server.post({}).json(), oracle.logits([5, 6]), atol=1e-4)


def test_an_encoder_decoder(tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    base = tiny.save(("t5", sizes), tmp_path / "base", decoder_start_token_id=tiny.BOS)
    config = peft.LoraConfig(target_modules=["q", "v"], lora_alpha=64, task_type="SEQ_2_SEQ_LM")
    oracle = fine_tuned(base, config, tmp_path / "adapter")
    assert tokens_of(tmp_path / "adapter", PROMPT, 12) == oracle.tokens(PROMPT, 12)


def test_a_base_with_code_of_its_own(tmp_path):
    base = remote.save("fused", tmp_path / "base")
    with engine_for(base, trust_remote_code=True) as (started, _):
        from rollserve.backends.transformers.loading import load_own_class

        checkpoint = started.deployed.base
        model = load_own_class(checkpoint, checkpoint.config, torch.float32, "cpu").model
    model = train(model, peft.LoraConfig(target_modules="all-linear"), tmp_path / "adapter")
    ids = tiny.byte_level_tokenizer().encode(PROMPT)
    for _ in range(6):
        ids.append(int(model(input_ids=torch.tensor([ids]))[0][0, -1].argmax()))
    settings = {"model_id": base, "trust_remote_code": True}
    assert tokens_of(tmp_path / "adapter", PROMPT, 6, **settings) == ids[-6:]
    assert tokens_of(base, PROMPT, 6, trust_remote_code=True) != ids[-6:]


def test_a_classifier_on_a_language_model(tiny_llama, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    config = peft.LoraConfig(target_modules=["q_proj"], task_type="SEQ_CLS")
    model = train(auto.from_pretrained(tiny_llama, num_labels=3), config, tmp_path)
    ids = torch.tensor([tiny.byte_level_tokenizer().encode(PROMPT)])
    with Server(tmp_path) as server:
        (labels,) = server.post({"inputs": PROMPT, "parameters": {"top_k": 3}}).json()
    scores = [entry["score"] for entry in sorted(labels, key=lambda entry: entry["label"])]
    np.testing.assert_allclose(scores, model(ids).logits[0].softmax(0).tolist(), atol=1e-5)


def test_what_cannot_be_served_is_refused(tiny_llama, tmp_path):
    prompted = peft.PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM")
    train(tiny.Oracle(tiny_llama).model, prompted, tmp_path / "prompted")
    with pytest.raises(StartupError, match="PROMPT_TUNING adds to the prompt"):
        info_for(tmp_path / "prompted")

    save_adapter(tiny_llama, adapter := tmp_path / "adapter", target_modules=["q_proj"])
    for layers, reason in ((1, r"no place for .*layers\.1"), (3, r"lacks .*layers\.2")):
        other = tiny.save("llama", tmp_path / str(layers), num_hidden_layers=layers)
        with pytest.raises(StartupError, match=reason):
            info_for(adapter, model_id=other)
    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000] + bytes(1000))
    with pytest.raises(StartupError, match="half-written"):
        info_for(adapter)
    weights.unlink()
    with pytest.raises(StartupError, match=r"adapter_model\.safetensors is missing"):
        info_for(adapter)


def test_a_pickled_adapter_beside_its_bases_weights(folder, tiny_llama):
    oracle = save_adapter(tiny_llama, folder)
    torch.save(load_file(file := folder / "adapter_model.safetensors"), file.with_suffix(".bin"))
    file.unlink()
    assert tokens_of(folder, PROMPT, 12) == oracle.tokens(PROMPT, 12)


def test_a_replacement_worker_finds_an_adapter_that_has_been_added(folder, tiny_llama):
    with Server(folder) as server:
        oracle = save_adapter(tiny_llama, folder)
        os.kill(server.worker_pid, signal.SIGKILL)
        server.wait_for_log("files have changed")
        assert_answers_as(server, oracle)


def test_model_in_lmis_body_names_an_adapter(folder, tiny_llama):
    oracle = save_adapter(tiny_llama, folder / "adapters/fr")
    with Server(folder) as server:
        reply = server.post({"inputs": PROMPT, "model": "fr"}).json()
        assert reply["generated_text"] == oracle.text(PROMPT, 30)
        assert "no adapter 'frr'" in server.post({"inputs": PROMPT, "model": "frr"}).text


def test_an_adapter_that_was_packed_wrongly_never_leaves_its_base_to_answer(tiny_llama, tmp_path):
    save_adapter(tiny_llama, adapter := tmp_path / "out/final")
    log = refusal(tmp_path, env={"HF_MODEL_ID": str(tiny_llama)})
    assert "The adapter in out/final/ would not be served. To serve one, move its files" in log
    assert info_for(tmp_path, model_id=tiny_llama, enable_lora=False)["adapter"] is None
    (adapter / "adapter_config.json").unlink()
    assert "no adapter_config.json" in refusal(adapter, env={"HF_MODEL_ID": str(tiny_llama)})


def test_an_adapter_below_whole_weights_is_named(folder, tiny_llama):
    save_adapter(tiny_llama, folder / "adapter")
    findings = json.loads(run("check", folder, "--json").stdout)["findings"]
    (warning,) = (f["message"] for f in findings if f["status"] == "warning")
    assert "The adapter in adapter/ is not served" in warning


def test_a_toolkit_scripts_pipeline_is_the_fine_tune(tiny_llama, tmp_path):
    oracle = save_adapter(tiny_llama, tmp_path)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/inference.py").write_text(
        "import torch\n"
        "def predict_fn(ids, pipeline): return pipeline.model(torch.tensor([ids]))[0][0].tolist()"
    )
    with Server(
        tmp_path, env={"HF_MODEL_ID": str(tiny_llama), "OPTION_QUANTIZE": "int4"}
    ) as server:
        np.testing.assert_allclose(server.post([5, 6]).json(), oracle.logits([5, 6]), atol=1e-4)
        assert "option.quantize: no effect" in server.log
