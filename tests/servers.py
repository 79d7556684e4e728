"""Servers on loopback."""

import contextlib
import gzip
import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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


@contextlib.contextmanager
def answering(answer):
    """Yields its address and the requests so far. `answer(request)` gives the status, the headers and the body."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            status, headers, body = answer(self)
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@contextlib.contextmanager
def wandb_cloud():
    """A stand-in for W&B's cloud. Yields its address and each run's rows, by project and id, then by line number."""
    runs = {}

    def graphql(query, variables):
        run_id = variables.get("name") or variables.get("id")
        if "upsertBucket" in query:
            project = {"name": variables.get("project"), "entity": {"name": "lab"}}
            return {"upsertBucket": {"bucket": {"id": run_id, "name": run_id, "project": project}}}
        if "historyTail" in query:
            lines = runs.get((variables["project"], run_id))
            if not lines:
                return {"model": None}
            counts = {"historyLineCount": len(lines), "logLineCount": 0, "eventsLineCount": 0}
            tails = {"historyTail": json.dumps([json.dumps(lines[max(lines)])]), "eventsTail": "[]"}
            texts = {"config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": {}}'}
            return {"model": {"bucket": {"id": run_id, "name": run_id, **counts, **tails, **texts}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{url}/file"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "lab", "flags": "{}", "teams": {"edges": []}}}

    def answer(request):
        body = gzip.decompress(request.body) if request.headers["Content-Encoding"] == "gzip" else request.body
        reply = {}
        if request.path.endswith("/file_stream"):
            if history := json.loads(body).get("files", {}).get("wandb-history.jsonl"):
                project, run_id = request.path.split("/")[-3:-1]
                lines = enumerate(map(json.loads, history["content"]), history["offset"])
                runs.setdefault((project, run_id), {}).update(lines)
        elif request.path.endswith("/graphql"):
            call = json.loads(body)
            if "Artifact" in call["query"].partition("(")[0]:
                return 400, {}, b"artifacts are not kept here"
            reply = {"data": graphql(call["query"], call.get("variables") or {})}
        return 200, {"Content-Type": "application/json"}, json.dumps(reply).encode()

    with answering(answer) as (url, _):
        yield url, runs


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
