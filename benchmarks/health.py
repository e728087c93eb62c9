"""How soon `/ping` answers, while the batch is full and 5 MB prompts keep coming."""

import argparse
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from statistics import median

from benchmarks.publish import publish, table
from benchmarks.servers import SMOLLM, Model, rollserve

BATCH, SECONDS = 32, 30
HUGE = "The ferry left the harbour at seven. " * 140_000


def call(url: str, route: str, body: bytes | None = None) -> tuple[int, bytes]:
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=600)) as connection:
        connection.request("POST" if body else "GET", route, body)
        response = connection.getresponse()
        return response.status, response.read()


def measure(url: str) -> str:
    stop, statuses = threading.Event(), Counter[tuple[bool, int]]()

    def client(prompt: str, **parameters: object) -> None:
        body = json.dumps({"inputs": prompt, "parameters": parameters}).encode()
        while not stop.is_set():
            statuses[prompt is HUGE, call(url, "/invocations", body)[0]] += 1

    with ThreadPoolExecutor(BATCH + 6) as pool:
        for _ in range(BATCH + 4):
            pool.submit(client, "Once", max_new_tokens=100, ignore_eos_token=True)
        pool.submit(client, HUGE)  # which is refused, as fast as it can be sent
        pool.submit(client, HUGE, truncate=256, max_new_tokens=1)
        times, until = [], time.monotonic() + SECONDS
        try:
            while (began := time.monotonic()) < until:
                assert call(url, "/ping")[0] == 200
                times.append(1000 * (time.monotonic() - began))
                time.sleep(0.02)
            assert f"rollserve_batch_size {BATCH}.0".encode() in call(url, "/metrics")[1]
        finally:
            stop.set()
    assert statuses.keys() == {(False, 200), (True, 200), (True, 424)}, statuses
    num_huge = statuses[True, 200] + statuses[True, 424]
    row = [f"{len(times):,}", f"{median(times):.0f}", f"{max(times):.0f}", str(num_huge)]
    return table(["Calls of `/ping`", "Median, ms", "Slowest, ms", "5 MB prompts"], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    write = parser.parse_args().write
    with rollserve(Model.fetch(SMOLLM)) as running:
        publish("health", measure(running.url), write)


if __name__ == "__main__":
    main()
