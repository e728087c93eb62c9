"""Runs in OpenVINO's environment. A line in is `[workload, jobs]`, and a line out a Figure."""

import json
import sys
import time
from itertools import count

import openvino_genai as genai


def main() -> None:
    scheduling = genai.SchedulerConfig()
    scheduling.cache_size = 1  # GB
    scheduling.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduling, "CPU")
    tokenizer, request_ids = pipeline.get_tokenizer(), count()
    for line in sys.stdin:
        workload, waiting = json.loads(line)
        sampling = {}
        if workload["temperature"]:
            sampling = {"do_sample": True} | {
                key: workload[key] for key in ("temperature", "top_p")
            }
        running: list[genai.GenerationHandle] = []
        tokens = {"prompt": 0, "output": 0}
        # As the HTTP client does for the others, before it starts its clock.
        pipeline.generate(["Warm up."], [genai.GenerationConfig(max_new_tokens=4)])
        began, pause = time.perf_counter(), 0.0
        while waiting or running:
            while waiting and len(running) < workload["clients"]:
                prompt, max_tokens = waiting.pop(0)
                config = genai.GenerationConfig(
                    max_new_tokens=max_tokens, ignore_eos=True, **sampling
                )
                token_ids = tokenizer.encode(prompt).input_ids
                running.append(pipeline.add_request(next(request_ids), token_ids, config))
                tokens["prompt"] += token_ids.size
            is_streaming, before = any(h.can_read() for h in running), time.perf_counter()
            pipeline.step()
            pause = max(pause, is_streaming * (time.perf_counter() - before))
            for handle in [h for h in running if h.get_status() != genai.GenerationStatus.RUNNING]:
                running.remove(handle)
                tokens["output"] += len(handle.read_all()[0].generated_ids)
        seconds = time.perf_counter() - began
        print(json.dumps([tokens[workload["counts"]] / seconds, pause]), flush=True)


if __name__ == "__main__":
    main()
