"""The results of `rlprof doctor`, for a terminal."""

from __future__ import annotations

from typing import Any

from rlprof_tracking.report.text import console, number, pct, printable, table


def print_capabilities(capabilities: list[dict[str, Any]]) -> None:
    rows = [(row["what"], "yes" if row["available"] else "no", row["detail"]) for row in capabilities]
    console().print(table(["what", "works here", "detail"], rows, text_columns=3))


def print_check(check: dict[str, Any]) -> None:
    out = console()
    for scenario in check["scenarios"]:
        rows = [
            (row["phase"], pct(row["truth_pct"]), pct(row["avg_util_pct"]), pct(row["util_error_pct"]), _mark(row))
            for row in scenario["rows"]
        ]
        out.print()
        out.print(table([scenario["title"], "truth", "ours", "stated error", ""], rows))
        for note in scenario["notes"]:
            out.print(printable(f"Note: {note}."))
    for row in check["sm_activity"]:
        expected = "{} to {} %".format(*row["expected_pct"])
        mark = "ok" if row["ok"] else "WRONG"
        out.print(f"SM activity while {row['phase']}: {pct(row['gpu_sm_active_pct'])}, expected {expected}: {mark}")
    launch = f"a tiny kernel costs the host {number(check['launch_us'], 'us')}"
    during = check["slowdown_during_trace_pct"]
    after = check["slowdown_after_trace_pct"]
    slowdown = f"{during:+.0f} % during a trace, {after:+.0f} % after"
    out.print(f"\n{printable(check['gpu'])}: {launch}; {slowdown}.")
    out.print("Passed." if check["passed"] else "FAILED: do not trust the marked figures on this machine.")


def _mark(row: dict[str, Any]) -> str:
    if row["avg_util_pct"] is None:
        return "withheld" if row["ok"] else "MISSING"
    return "ok" if row["ok"] else "WRONG"
