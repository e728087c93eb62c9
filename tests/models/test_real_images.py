"""SmolVLM on a real server with real pictures, against transformers in fp32."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.cbook
import openai
import torch
import transformers
from PIL import Image

from tests.images.families import asking
from tests.support.server import Server, at_once, model_folder

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile, where its default is up to 17, which take two cores half a minute.
SMALL = '{"size": {"longest_edge": 512}}'
PICTURES = {
    name: Path(matplotlib.cbook.get_sample_data(name, asfileobj=False))
    for name in ("grace_hopper.jpg", "logo2.png")
}
QUESTION = "Describe this picture."


def expected_reply(processor, model, picture):
    content = [{"type": "image"}] * bool(picture) + [{"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    images = [[picture]] if picture else None
    inputs = processor(text=text, images=images, size={"longest_edge": 512}, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, length:]
    return length, processor.decode(tokens, skip_special_tokens=True)


def on_white(path):
    picture = Image.open(path).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def test_pictures_in_a_batch_with_text(tmp_path):
    properties = f"option.model_id={MODEL}\noption.dtype=fp32\noption.mm_processor_kwargs={SMALL}"
    chats = [asking(path.read_bytes(), QUESTION) for path in PICTURES.values()]
    with Server(model_folder(tmp_path, properties)) as server, ThreadPoolExecutor() as pool:
        assert (server.info["backend"], server.info["max_images"]) == ("native", 16), server.log
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
        long = pool.submit(server.stream, "Once", max_new_tokens=300, ignore_eos_token=True)
        replies = at_once(
            lambda messages: chat.create(
                model="any", messages=messages, temperature=0, max_tokens=12
            ),
            [*chats, asking(QUESTION)],
        )
        assert len(long.result()) == 300

    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    expected = [
        expected_reply(processor, model, p) for p in [*map(on_white, PICTURES.values()), None]
    ]
    assert [(r.usage.prompt_tokens, r.choices[0].message.content) for r in replies] == expected
    assert len({text for _, text in expected}) == 3
