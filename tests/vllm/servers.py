"""Real `vllm serve` processes, on the loopback address."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import openai
import psutil

HOST = "127.0.0.1"
GRACE = "--shutdown-timeout=100"
"""Without it, vLLM kills its other processes at once."""
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.2)


class Server:
    def __init__(self, model, flags, variables, log):
        self.model, self._log, port = str(model), log, free_port()
        self.url = f"http://{HOST}:{port}"
        command = [Path(sys.executable).with_name("vllm"), "serve", model, *flags]
        # As for a user, the engine has a process of its own.
        environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1", **variables}
        self.process = subprocess.Popen(
            list(map(str, [*command, "--host", HOST, "--port", port])),
            env={name: value for name, value in environment.items() if value is not None},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=direct
        )

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def get(self, path):
        with _OPENER.open(self.url + path, timeout=60) as response:
            return response.read().decode()

    def is_ready(self):
        assert self.process.poll() is None, "the server has ended"
        try:
            self.get("/health")
        except OSError:
            return False
        return True

    def metric(self, name, label=""):
        """The sum of the series whose labels contain `label`."""
        pattern = rf"^vllm:{name}{{.*{re.escape(label)}.*}} (\S+)$"
        values = re.findall(pattern, self.get("/metrics"), re.MULTILINE)
        assert values
        return sum(map(float, values))

    def complete(self, prompt, max_tokens=16, temperature=0, stream=False, **settings):
        """Goes on past an end of text, and returns tokens too, unless `settings` say otherwise."""
        return self.client.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            stream=stream,
            extra_body={"return_token_ids": True, "ignore_eos": True} | settings,
        )

    def stop(self):
        """Asks as a service manager does. No process may be left, and none may have failed."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        assert self.process.wait(120) == 0
        wait_for(lambda: not any(map(_is_alive, children)))
        assert "Traceback" not in self.log()
        assert GRACE not in self.process.args or "force killing" not in self.log()


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def start(model, *flags, **variables):
    """A server that is still starting. A variable of `None` is unset."""
    with tempfile.NamedTemporaryFile("a") as log:
        server = Server(model, flags, variables, log)
        try:
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.process.pid, signal.SIGKILL)
            server.process.wait()
            server.client.close()
            print(server.log())


@contextlib.contextmanager
def serve(model, *flags, **variables):
    """A server that is ready, and that has to stop cleanly."""
    with start(model, *flags, **variables) as server:
        wait_for(server.is_ready, 1200)
        yield server
        server.stop()
