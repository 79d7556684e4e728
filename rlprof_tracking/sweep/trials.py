"""Runs a sweep's trials under `rlprof run`, and keeps the receipts from which a sweep resumes."""

from __future__ import annotations

import hashlib
import json
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rlprof_tracking.analysis.history import History
from rlprof_tracking.records import folder
from rlprof_tracking.records.lock import FolderLock, has_writer
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.sweep.grid import Combination
from rlprof_tracking.sweep.process_tree import run_tree
from rlprof_tracking.sweep.ranking import Trial

_LOGS = "logs"
_TAIL_BYTES = 16_384
_ERROR_LINE = re.compile(r"[\w.]*(Error|Exception|Interrupt)\b|.*\berror: ")


def sweep_name(template: Sequence[str], conditions: Sequence[object]) -> str:
    """The same for the same command, whatever values are swept. `conditions` are flags that change what is measured."""
    target = template[1] if template[0] == "-m" else Path(template[0]).stem
    return f"sweep-{_slug(target)}-{_digest([list(template), list(conditions)])}"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Makes the sweep's folder, and keeps other sweeps out of it."""
    if (path / folder.META).exists():
        raise ValueError(f"{path} is a run, not a sweep; choose another --run-name")
    (path / _LOGS).mkdir(parents=True, exist_ok=True)
    lock = FolderLock(path)
    try:
        for run in path.iterdir():
            if run.is_dir() and has_writer(run):
                raise ValueError(f"{run} is still running, from a sweep that was killed; end it or wait for it")
        yield
    finally:
        lock.release()


@dataclass
class Sweep:
    """A folder of runs. A trial that finished has a receipt in `logs/`, beside its output."""

    path: Path
    flags: Sequence[str]  #: for `rlprof run`
    timeout_s: float | None
    script_has_changed: bool = False  #: since a trial that had finished

    def earlier(self, combination: Combination, repeat: int) -> Trial | None:
        """The trial, if it has finished before, with the script as it is now, and its run can still be read."""
        try:
            receipt_path = self._log(_stem(combination, repeat), "json")
            receipt = json.loads(receipt_path.read_bytes())
            name = receipt["name"]
            script = receipt["script"]
            run = _finished_run(self.path / name)
        except (OSError, ValueError, LookupError, TypeError):
            return None
        if script != _script_digest(combination):
            self.script_has_changed = True
            return None
        trial = self._trial(combination, repeat, name)
        return trial("finished", None, run=run, reused=True)

    def run(self, combination: Combination, repeat: int) -> Trial:
        stem = _stem(combination, repeat)
        script = _script_digest(combination)
        name = self._unused_name(stem)
        tags = [f"--tag={key}={value}" for key, value in {**combination.settings, "sweep": self.path.name}.items()]
        flags = [*tags, *self.flags, f"--log-dir={self.path}", f"--run-name={name}"]
        command = [sys.executable, "-m", "rlprof_tracking", "run", *flags, "--", *combination.words]
        trial = self._trial(combination, repeat, name)
        stderr = self._log(name, "err")
        code = run_tree(command, self._log(name, "out"), stderr, self.timeout_s)
        if code is None:
            return trial("timed_out", f"timed out after {self.timeout_s:g} s")
        if code:
            return trial("failed", _why(code, stderr))
        try:
            run = _finished_run(self.path / name)
        except (OSError, ValueError) as error:
            return trial("failed", str(error))
        folder.write_file(self._log(stem, "json"), json.dumps({"name": name, "script": script}))
        return trial("finished", None, run=run)

    def _unused_name(self, stem: str) -> str:
        """Under the name of a failed try, the profiler would resume that run and add the two up."""
        name = stem
        tries = 1
        while (self.path / name).exists() or self._log(name, "err").exists():
            tries += 1
            name = f"{stem}-try{tries}"
        return name

    def _trial(self, combination: Combination, repeat: int, name: str) -> partial[Trial]:
        """All of it but its outcome."""
        run_dir = str(self.path / name)
        log = str(self._log(name, "err"))
        return partial(Trial, combination, repeat, run_dir=run_dir, log=log)

    def _log(self, name: str, suffix: str) -> Path:
        return self.path / _LOGS / f"{name}.{suffix}"


def _finished_run(path: Path) -> tuple[RunMeta, History]:
    if not path.exists():
        raise ValueError("the script ended with no training to profile")
    meta = folder.read_meta(path)
    history = History(folder.read_windows(path))
    if meta.status not in ("finished", "stopped"):
        raise ValueError(f"the script ended without an error, but its run has the status {meta.status}")
    if not history.totals()[0].wall_ns:
        raise ValueError("its run measured nothing")
    return meta, history


def _stem(combination: Combination, repeat: int) -> str:
    """Values that read alike once they are made safe for a file name differ in the digest."""
    settings = sorted(combination.settings.items())
    readable = _slug("_".join(f"{name}-{value}" for name, value in settings))
    return f"{readable}-{_digest([settings, combination.words])}-r{repeat}"


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text)[:80].strip("._") or "run"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _script_digest(combination: Combination) -> str | None:
    try:
        return hashlib.sha256(Path(combination.words[0]).read_bytes()).hexdigest()
    except OSError:  # a module
        return None


def _why(code: int, stderr: Path) -> str:
    if code < 0:
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
        return f"killed by {name}{hint}"
    with stderr.open("rb") as file:
        file.seek(max(stderr.stat().st_size - _TAIL_BYTES, 0))
        tail = file.read().decode(errors="replace")
    lines = [line.strip() for line in tail.splitlines() if line.strip()]
    # Trackers and exit handlers may print after the error.
    telling = [line for line in lines if _ERROR_LINE.match(line)] or lines
    return f"exit status {code}: {telling[-1]:.300}" if telling else f"exit status {code}"
