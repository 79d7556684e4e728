"""Logs with known times, in the forms in which trainers write them."""

import json
from pathlib import Path

import pytest

from rlprof_tracking import load_run

PREFIX = "\x1b[36m(TaskRunner pid=41, ip=10.0.0.2)\x1b[0m "
#: Of the four steps of `verl_rows`.
VERL_SECONDS = {"generation": 240, "update": 120, "weight_sync": 16, "eval": 400, "checkpoint": 20, "other": 4}


def verl_rows(steps=4, gen=60.0):
    """As verl 0.9 logs them on 8 GPUs: the checkpoint lies inside the step, and the validation outside."""
    for step in range(1, steps + 1):
        timers = {"gen": gen, "old_log_prob": 10.0, "update_actor": 20.0, "update_weights": 4.0}
        if step % 4 == 0:
            timers["save_checkpoint"] = 20.0
        timers["step"] = sum(timers.values()) + 1
        if step % 2 == 0:
            timers["testing"] = 200.0
        row = {
            "critic/score/mean": step / 10,
            "response_length/mean": 300.0,
            "response_length/max": 1200.0,
            "prompt_length/mean": 100.0,
            **{f"timing_s/{name}": seconds for name, seconds in timers.items()},
            "perf/total_num_tokens": 40_000,
            "perf/time_per_step": timers["step"],
            "perf/throughput": 40_000 / timers["step"] / 8,
        }
        yield step, row


def verl_line(step, row):
    return f"{PREFIX}step:{step} - " + " - ".join(f"{key}:np.float64({value})" for key, value in row.items()) + "\n"


def verl_log(name="verl.log", before="", **changes):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(before + "".join(verl_line(*row) for row in verl_rows(**changes)))
    return path


def json_lines(rows, name="metrics.jsonl"):
    """`rows` are pairs of a step and its metrics."""
    Path(name).write_text("".join(json.dumps({"step": step, "data": row}) + "\n" for step, row in rows))
    return name


def seconds_of(summary):
    stats = summary["phase_stats"]
    return pytest.approx({name: own["total_time_ms"] / 1000 for name, own in stats.items()}, abs=1e-3)


def summary_of(source, **options):
    return load_run(source, **options).summary()
