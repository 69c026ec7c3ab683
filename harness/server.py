"""A server in processes of its own, as its users run it."""

import base64
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import PIL.Image

from harness.forks import children_of
from harness.ranks import free_port

KEY = "a key"
COMMAND = Path(sys.executable).with_name("dit-wrapper")


class Server:
    def __init__(self, *words, waits=True, program=COMMAND, **popen):
        self.port, self._output = free_port(), tempfile.TemporaryFile("w+")  # noqa: SIM115
        words = [*words, "--port", self.port]
        command = [program, "serve", *map(str, words)]
        self.process = subprocess.Popen(command, stdout=self._output, stderr=self._output, **popen)
        self.address = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.address}/v1", api_key=KEY, max_retries=0, timeout=120)
        self.statuses, self._waits = [], waits

    def __enter__(self):
        try:
            if self._waits:
                self.wait_until("ready")
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    def output(self):
        return os.pread(self._output.fileno(), 1 << 20, 0).decode()

    def send(self, path, body=None, method=None, **headers):
        """The status, the headers and the body."""
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json", **headers}
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.address + path, data, headers, method=method), timeout=120
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            content = response.read()
            is_json = response.headers["content-type"] == "application/json"
            return response.status, response.headers, json.loads(content) if is_json else content.decode()

    def wait_until(self, status):
        def has_it():
            assert self.process.poll() is None, self.output()
            try:
                code, _, body = self.send("/health")
            except OSError:
                assert not self.statuses, "/health has stopped answering."
                return False
            assert (code == 200) == (body["status"] == "ready")
            self.statuses.append(body["status"])
            return body["status"] == status

        until(has_it)

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (\S+)", self.send("/metrics")[2], re.MULTILINE)[1])

    def wait_for_requests(self, count):
        until(lambda: self.metric("dit_wrapper_requests_in_progress") == count)

    def ranks(self):
        return children_of(self.process.pid)

    def draw(self, prompt="a cat", **fields):
        return decoded(self.client.images.generate(prompt=prompt, extra_body=fields).data[0].b64_json)


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def decoded(text):
    return PIL.Image.open(io.BytesIO(base64.b64decode(text)))
