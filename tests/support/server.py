"""A real `rollserve serve`, in a process of its own, on a free loopback port."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import boto3
import botocore.config
import httpx
import psutil

ROLLSERVE = Path(sys.executable).with_name("rollserve")
PATIENCE = 240  # seconds before a wait counts as a hang


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def at_once(function, arguments, stagger=0.0):
    arguments = list(arguments)

    def call(index):
        time.sleep(index * stagger)
        return function(arguments[index])

    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(call, range(len(arguments))))


def run(*arguments, env=None, **options):
    command, env = [ROLLSERVE, *map(str, arguments)], os.environ | (env or {})
    return subprocess.run(
        command, capture_output=True, text=True, env=env, timeout=PATIENCE, **options
    )


def model_folder(folder, properties="", handler=None):
    (folder / "serving.properties").write_text(textwrap.dedent(properties))
    if handler:
        (folder / "model.py").write_text(textwrap.dedent(handler))
    return folder


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


class Server:
    def __init__(self, *arguments, env=None, cwd=None, wait=True, command=None):
        self.process = subprocess.Popen(
            list(map(str, command or [ROLLSERVE, "serve", "--port", "0", *arguments])),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=cwd,
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **(env or {})},
        )
        self.log = ""
        self._wait = wait
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def __enter__(self):
        try:
            if self._wait:
                self.wait_for_log("Ready in")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()

    def _read_log(self):
        with self.process.stdout as lines:
            for line in lines:
                self.log += line

    def wait_for_log(self, pattern):
        wait_for(lambda: re.search(pattern, self.log) or not self._reader.is_alive())
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    def exit_status(self):
        status = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status

    @property
    def worker_pid(self):
        return int(re.findall(r"Worker (\d+) is loading", self.log)[-1])

    @cached_property
    def url(self):
        return self.wait_for_log(r"Listening on ([^\s\"]+)")[1]

    @cached_property
    def http(self):
        return httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    @cached_property
    def runtime(self):
        config = botocore.config.Config(
            read_timeout=PATIENCE, retries={"max_attempts": 0}, max_pool_connections=32
        )
        return boto3.Session().client("sagemaker-runtime", endpoint_url=self.url, config=config)

    @property
    def info(self):
        return self.http.get("/info").json()

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for f in families for s in f.samples if s.name == f"rollserve_{name}"]
        assert samples, f"there is no {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def post(self, body, route="/invocations"):
        return self.http.post(
            route, content=json.dumps(body), headers={"Content-Type": "application/json"}
        )

    def open_session(self):
        reply = self.post({"requestType": "NEW_SESSION"})
        assert reply.status_code == 200, reply.text
        return reply.headers["X-Amzn-SageMaker-New-Session-Id"].partition(";")[0]

    def raw_post(self, body, route="/invocations", claimed=0):
        """A socket on which the request has gone out. It may claim to be longer than it is."""
        data, url = json.dumps(body).encode(), httpx.URL(self.url)
        head = f"POST {route} HTTP/1.1\r\nHost: here\r\nContent-Length: {claimed or len(data)}"
        client = socket.create_connection((url.host, url.port), PATIENCE)
        client.sendall(f"{head}\r\n\r\n".encode() + data)
        return client

    def generate(self, prompt, **parameters):
        response = self.post({"inputs": prompt, "parameters": parameters})
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, prompt, **parameters):
        response = self.post({"inputs": prompt, "parameters": parameters, "stream": True})
        assert response.status_code == 200, response.text
        assert response.text.endswith("\n")
        return [json.loads(line) for line in response.text.splitlines()]


def refusal(*arguments, env=None):
    """The log of a server that must not start."""
    with Server(*arguments, env=env, wait=False) as server:
        assert server.exit_status() == 1, server.log
        return server.log
