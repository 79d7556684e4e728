"""The gain that each finding promises, against the gain of following its advice.

    python benchmarks/gains.py [--seconds S] [--cpu-time] [NAME ...]

Each script of `slow_scripts.py` runs three times: under `rlprof run` for the promise, then unprofiled, without and with
its remedy. `--newcomer` instead starts from default PPO and follows the first finding until none is left.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import slow_scripts

from rlprof_tracking import load_run
from rlprof_tracking.sb3 import ProfilerCallback

_CLOSE = 0.25


def run(*words: str) -> dict[str, float]:
    output = subprocess.run([sys.executable, *words], check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def real_gain(name: str, seconds: str, pace: str) -> float:
    """By CPU time the two run at once, so that whatever else the machine does slows both alike."""
    commands = [(slow_scripts.__file__, name, seconds, *flags) for flags in ((), ("--fixed",))]
    with ThreadPoolExecutor(2 if pace == "steps_per_cpu_s" else 1) as pool:
        slow, fixed = pool.map(lambda words: run(*words)[pace], commands)
    return fixed / slow


def promise(name: str, seconds: str) -> dict[str, Any] | None:
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--quiet", "--log-dir", folder, "--run-name", "slow")
        run("-m", "rlprof_tracking", "run", *flags, slow_scripts.__file__, name, seconds)
        findings = load_run(Path(folder, "slow")).summary()["findings"]
    return next((finding for finding in findings if finding["id"] == slow_scripts.CASES[name].finding), None)


def compare(names: list[str], seconds: str, pace: str) -> None:
    print("| script | finding | promised | real |\n|---|---|--:|--:|")
    is_close = []
    for name in names:
        finding = promise(name, seconds)
        real = real_gain(name, seconds, pace)
        promised = finding and finding["max_speedup"]
        if promised:
            is_close.append(abs(real / promised - 1) <= _CLOSE)
        cells = (name, finding["id"] if finding else "missed", f"{promised:.2f}" if promised else "null", f"{real:.2f}")
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{sum(is_close)} of {len(is_close)} promises are within {_CLOSE:.0%}.")


def follow_advice(seconds: float, pace_name: str) -> None:
    """Only by the words of the advice: each `name=value` in its first sentence is set."""
    slow_scripts.torch.set_num_threads(1)
    settings: dict[str, Any] = {}
    first_pace = None
    while True:
        pace = slow_scripts.Pace(seconds)
        with tempfile.TemporaryDirectory() as folder:
            profiler = ProfilerCallback(log_dir=folder, trackers=[], verbose=0)
            slow_scripts.sb3(pace, callbacks=[profiler], **settings)
            summary = profiler.summary()
        first_pace = first_pace or pace.result()[pace_name]
        print(f"{pace.result()[pace_name] / first_pace:.2f}x with {settings}", flush=True)
        findings = [finding for finding in summary["findings"] if finding["id"] != "starved"]
        if not findings:
            return
        fix = findings[0]["fix"].partition(". ")[0]
        print(f"  {findings[0]['id']} ({findings[0]['effect']}): {fix}")
        changes = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", fix)}
        if "set_default_validate_args(False)" in fix:
            changes = {"checks": False}
        if not changes:
            return
        settings.update(changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(slow_scripts.CASES))
    parser.add_argument("--seconds", default="6")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that has other work")
    parser.add_argument("--newcomer", action="store_true")
    args = parser.parse_args()
    pace = "steps_per_cpu_s" if args.cpu_time else "steps_per_s"
    if args.newcomer:
        follow_advice(float(args.seconds), pace)
    else:
        compare(args.names, args.seconds, pace)


if __name__ == "__main__":
    main()
