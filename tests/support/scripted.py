"""An engine whose model says what it is told to, unless a grammar forbids that."""

from copy import deepcopy
from types import SimpleNamespace

import httpx
import numpy as np

from rollserve.engine.client import EngineClient
from rollserve.engine.loop import RollingEngine
from rollserve.engine.runner import CacheGroup
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.tokenizer import Tokenizer
from rollserve.engine.types import ModelInfo
from tests.support import tiny
from tests.support.proving import ask, responder_for

# As in real tokenizers, these are special tokens, whose text the engine leaves out.
SPECIAL = """[TOOL_CALLS] [ARGS] <|python_tag|> <think> </think> <tool_call> </tool_call> <|start|>
<|channel|> <|message|> <|end|> <|call|> <|constrain|> <|"|> <|tool_call> <tool_call|> <|channel>
<channel|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|> ｜DSML｜""".split()  # noqa: SIM905


class Scripted:
    """Where a grammar rules its next token out, it says one of the two after that if it may."""

    def __init__(self):
        self.pretrained = deepcopy(tiny.byte_level_tokenizer())
        self.pretrained.add_special_tokens({"additional_special_tokens": SPECIAL})
        self.prompt, self._script, self._settings = "", [], {}
        tokenizer, eos = Tokenizer(self.pretrained), frozenset([tiny.EOS])
        self.model_info = ModelInfo("parrot", tokenizer, len(self.pretrained), 4000, eos, False)
        scheduler = Scheduler(SchedulerConfig([CacheGroup(999)], 16, 4, 4000))
        self._sequences = scheduler._sequences
        runner = SimpleNamespace(run=self._run)
        self.engine = EngineClient(RollingEngine(runner, scheduler, self.model_info), 4)

    def will_say(self, template, text, **settings):
        self.pretrained.chat_template, self._settings = template, settings
        self._script = [*self.pretrained.encode(text, add_special_tokens=False), tiny.EOS]
        return self

    def post(self, body, route="/v1/chat/completions"):
        return ask(responder_for(self, **self._settings), body, route)

    def chat(self, **fields):
        body = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 400}
        return self.post(body | {"temperature": 0} | fields)

    def transport(self, library=httpx):
        """For a real client, which may be built on a fork of httpx."""

        def answer(request):
            reply = self.post(request.content, request.url.path)
            headers = {"Content-Type": reply.headers["content-type"]}
            return library.Response(reply.status_code, headers=headers, content=reply.content)

        return library.MockTransport(answer)

    def _run(self, plan):
        sampling = [self._sequences[chunk.sequence_id] for chunk in plan if chunk.samples]
        logits = np.zeros((len(sampling), self.model_info.vocab_size), np.float32)
        for row, sequence in zip(logits, sampling, strict=True):
            self.prompt, place = self.pretrained.decode(sequence.prompt), 0
            for token_id in sequence.generated:
                coming = self._script[place:][:3]
                place += coming.index(token_id) + 1 if token_id in coming else 0
            wishes = self._script[place:][:3]
            row[wishes[::-1]] = 100 * np.arange(1, len(wishes) + 1)
        return logits
