"""Real servers on loopback."""

import contextlib
import socket
import subprocess
import sys
import time
import urllib.request

import psutil


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


class MlflowServer:
    """Keeps its port and its database when it is killed and started again."""

    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{self.folder}/mlflow.db"]
        command += ["--artifacts-destination", str(self.folder / "artifacts")]
        with (self.folder / "server.log").open("ab") as log:
            self.process = psutil.Popen(command, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT)
        wait_until(self._answers, "mlflow server", 180)
        return self

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=2):
            return True
        return False

    def kill(self):
        if self.process is not None and self.process.poll() is None:
            processes = [self.process, *self.process.children(recursive=True)]
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self.process.wait()
