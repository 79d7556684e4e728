"""Nothing that the profiler prints can raise, exit, block or change the exit status."""

import pytest

from tests.planted import python

SCRIPT = """
import io, os, signal, sys, time
from rlprof_tracking import Profiler

def pipe(number, reader_stays):
    reader, writer = os.pipe()
    os.dup2(writer, number)
    if not reader_stays:
        return os.close(reader)
    os.set_blocking(writer, False)
    try:
        while os.write(writer, b"x" * 4096): pass
    except BlockingIOError:
        os.set_blocking(writer, True)

for number, stream in ((1, "stdout"), (2, "stderr")):
    {harm}
with Profiler(run_name="Läufer ✓", alerts="gpu_power_w > 1") as prof, prof.phase("Übung"):
    prof.step()
    time.sleep(0.2)  # so that the phase is among the largest
open("saved", "w").close()
"""


@pytest.mark.parametrize(
    "harm",
    [
        "pipe(number, False)",
        "pipe(number, False); signal.signal(signal.SIGPIPE, signal.SIG_DFL)",
        "pipe(number, True)",
        "getattr(sys, stream).close()",
        "setattr(sys, stream, None)",
        "os.dup2(os.open('/dev/full', os.O_WRONLY), number)",
        "getattr(sys, stream).close(); import logging; logging.basicConfig()",
    ],
)
def test_a_stream_that_takes_nothing(harm, tmp_path):
    done = python("-c", SCRIPT.format(harm=harm), check=False)
    assert (done.returncode, (tmp_path / "saved").exists()) == (0, True)


def test_a_stream_that_takes_only_ascii():
    done = python("-c", SCRIPT.format(harm="getattr(sys, stream).reconfigure(encoding='ascii', errors='strict')"))
    assert ("L?ufer ?" in done.stdout, "?bung" in done.stdout, "cannot fire" in done.stderr) == (True, True, True)
