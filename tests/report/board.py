"""A real TensorBoard on loopback."""

import contextlib
import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil

from tests.servers import free_port, wait_until


def get(url):
    with urllib.request.urlopen(url, timeout=30) as response:
        return json.load(response) if "json" in response.headers["Content-Type"] else response.read().decode()


@contextlib.contextmanager
def tensorboard(*flags, runs, before=""):
    """Yields its address once it has found this many `runs`. The code `before` runs in its process first."""
    port = free_port()
    url, log = f"http://127.0.0.1:{port}", Path("tensorboard.log")
    code = f"{before}\nfrom tensorboard.main import run_main\nrun_main()"
    with log.open("wb") as out:
        command = [sys.executable, "-c", code, "--host", "127.0.0.1", "--port", str(port), *flags]
        process = psutil.Popen(command, stdout=out, stderr=subprocess.STDOUT)

    def is_ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return len(get(f"{url}/data/runs")) >= runs
        return False

    try:
        wait_until(is_ready, "TensorBoard")
        yield url
    finally:
        with contextlib.suppress(psutil.Error):
            for item in (process, *process.children(recursive=True)):
                item.kill()
        process.wait()
