"""The sampler's signals must not reach the program."""

import asyncio
import cProfile
import ctypes
import os
import pstats
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from rlprof_tracking import Profiler
from tests.planted import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sampler needs Linux")


def profiler():
    return Profiler(trackers=[], verbose=0)


def spin(cpu_s):
    until = time.thread_time() + cpu_s
    while time.thread_time() < until:
        sum(range(1000))


def functions(prof):
    return {spot["function"] for spot in prof.summary()["hotspots"]}


def test_no_system_call_is_cut_short():
    libc, results = ctypes.CDLL(None), set()  # unlike Python's own calls, these are not tried again
    with profiler() as prof:
        for _ in range(150):
            spin(0.004)
            results |= {libc.usleep(1500), libc.poll(None, 0, 1)}
    assert results == {0}
    assert "spin" in functions(prof)


@pytest.mark.parametrize("before", [True, False])
def test_the_programs_own_sigurg_handler_gets_its_signals_and_no_others(before):
    heard = []

    def handler(*_):
        heard.append(1)

    try:
        if before:
            signal.signal(signal.SIGURG, handler)
        with profiler() as prof:
            if not before:
                spin(0.05)
                signal.signal(signal.SIGURG, handler)
            spin(0.2)
            signal.raise_signal(signal.SIGURG)
        assert (heard, signal.getsignal(signal.SIGURG)) == ([1], handler)
    finally:
        signal.signal(signal.SIGURG, signal.SIG_DFL)
    assert "spin" in functions(prof)


def test_sampling_goes_on_when_the_program_puts_back_the_handlers_that_it_found():
    with profiler() as prof:
        signal.signal(signal.SIGURG, signal.SIG_DFL)
        spin(0.3)
    assert "spin" in functions(prof)
    assert prof.summary()["notes"] == []


def test_our_sampling_thread_cannot_take_ctrl_c_from_the_main_one():
    with profiler():
        spin(0.2)
        (thread,) = [thread for thread in threading.enumerate() if thread.name == "rlprof-sampler"]
        status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
    blocked = int(status.partition("SigBlk:")[2].split()[0], 16)
    assert blocked >> (signal.SIGINT - 1) & 1


def test_nothing_is_left_after_the_run_or_in_a_forked_child():
    timers, original = Path("/proc/self/timers"), signal.set_wakeup_fd
    with profiler():
        spin(0.05)
        if not (child := os.fork()):
            os._exit(signal.getsignal(signal.SIGURG) != signal.SIG_DFL)
        assert os.waitpid(child, 0)[1] == 0
    assert (signal.getsignal(signal.SIGURG), signal.set_wakeup_fd) == (signal.SIG_DFL, original)
    assert not timers.exists() or f"signal: {signal.SIGURG:d}/" not in timers.read_text()


def test_a_program_that_replaces_the_process_hears_nothing():
    after = (
        "import signal, time; signal.signal(signal.SIGURG, lambda *_: print('heard'))\n"
        "until = time.thread_time() + 0.3\n"
        "while time.thread_time() < until: pass\n"
        "print('done')"
    )
    script = (
        "import os, sys; from rlprof_tracking import Profiler\n"
        f"Profiler(trackers=[], verbose=0).start(); os.execv(sys.executable, [sys.executable, '-c', {after!r}])"
    )
    assert python("-c", script).stdout == "done\n"


def test_asyncio_keeps_its_signals():
    async def main():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
        spin(0.2)
        signal.raise_signal(signal.SIGUSR1)
        await asyncio.wait_for(heard.wait(), 30)

    with profiler() as prof:
        asyncio.run(main())
    assert "spin" in functions(prof)


def test_another_profiler_goes_on_working():
    with profiler() as prof, cProfile.Profile() as other:
        for _ in range(30):
            spin(0.01)
    assert [stats[0] for key, stats in pstats.Stats(other).stats.items() if key[2] == "spin"] == [30]
    assert "spin" in functions(prof)


def test_a_debugger_does_not_step_into_the_sampler():
    script = (
        "import io, pdb, sys; from rlprof_tracking import Profiler\n"
        "with Profiler(trackers=[], verbose=0) as prof:\n"
        "    pdb.Pdb(stdin=io.StringIO('step\\n' * 3 + 'continue\\n'), stdout=sys.stdout).set_trace()\n"
        "    sum(range(5_000_000))\n"
        "    sum(range(5_000_000))\n"
        "    sum(range(5_000_000))\n"
        "    pass\n"
        "print('steps:', prof.summary()['env_steps'])"
    )
    output = python("-c", script).stdout
    assert "cpu_timer" not in output
    assert "steps: 0" in output


def test_off_the_main_thread_both_waits_and_work_are_seen():
    def wait():
        time.sleep(0.5)

    def train():
        with prof:
            wait()
            spin(0.3)

    prof = profiler()
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    waiting = {spot["function"]: spot["waiting_pct"] for spot in prof.summary()["hotspots"][::-1]}
    assert (waiting["wait"] > 90, waiting["spin"] < 50, prof.summary()["notes"]) == (True, True, [])


WATCHED = """
import gc, threading, time
from rlprof_tracking.measure.stacks import frames_of

class Litter:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(0.001)  # lets go of the GIL

def dive(depth):
    return dive(depth - 1) if depth else time.sleep(0.0001)

def watch(thread=threading.get_ident()):
    for _ in range(600):
        Litter()
        assert frames_of(thread)[-1].f_code.co_name == "<module>"
        time.sleep(0.0001)
    print("seen")

gc.set_threshold(20)
watcher = threading.Thread(target=watch)
watcher.start()
while watcher.is_alive():
    dive(600)
    time.sleep(0.003)
    assert gc.isenabled()
"""


def test_looking_at_a_thread_survives_finalisers_and_leaves_the_collector_on():
    assert python("-c", WATCHED).stdout == "seen\n"
