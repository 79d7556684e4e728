"""How long `rlprof report` takes for a large console log of verl, and how much memory. The aim: 30 s and 200 MB."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PREFIX = "\x1b[36m(TaskRunner pid=41)\x1b[0m "
#: A real row has about this many figures that are no timers.
FIGURES = "".join(f" - actor/figure_{number}/mean:np.float64(0.{number}123456789012345)" for number in range(60))
SAMPLE = (
    f"{PREFIX}[response] First step: add 17 and 25, which gives 42. So the answer is \\boxed{{42}}.\n"
    "Training Progress:  25%|██▌       | 1/4 [01:35<04:45, 95.0s/it]\r"
)
#: By the kind of log, how often other output is printed between two rows.
KINDS = {"mostly samples": 300, "only rows": 0}


def write_log(path: Path, size: int, samples: int) -> int:
    """Returns the number of steps."""
    step = 0
    with path.open("wb") as file:
        while file.tell() < size:
            step += 1
            timers = {"gen": 40 + step % 7, "old_log_prob": 7, "update_actor": 25, "update_weights": 3, "step": 83}
            timings = "".join(f" - timing_s/{name}:{seconds}.25" for name, seconds in timers.items())
            file.write(f"{PREFIX}step:{step}{FIGURES}{timings} - critic/score/mean:0.5\n{SAMPLE * samples}".encode())
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=500)
    args = parser.parse_args()
    for kind, samples in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "verl.log")
            steps = write_log(log, args.mb * 10**6, samples)
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            began = time.perf_counter()
            output = subprocess.check_output([sys.executable, "-m", "rlprof_tracking", "report", "--json", log])
            wall_s = time.perf_counter() - began
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
        if (read := json.loads(output)["updates"]) != steps:
            sys.exit(f"{read} of {steps} steps were read")
        cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        peak_mb = after.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        print(
            f"{args.mb} MB, {kind}: {steps:,} steps in {wall_s:.1f} s ({cpu_s:.1f} s of CPU), {peak_mb:.0f} MB so far"
        )


if __name__ == "__main__":
    main()
