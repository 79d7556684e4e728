"""The trial's process: it runs the script, flips the switches between its iterations, and then kills itself.

python -m rlprof_tracking.switches.trial FOLDER SECONDS (SCRIPT | -m MODULE) ...
"""

from __future__ import annotations

import contextlib
import os
import random
import runpy
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from rlprof_tracking.analysis.findings.effects import CHANGES_LEARNING
from rlprof_tracking.measure.patch.hiding import hide_patches, own_work
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.records.faults import describe
from rlprof_tracking.records.redaction import redact
from rlprof_tracking.switches import log
from rlprof_tracking.switches.iterations import Iterations
from rlprof_tracking.switches.rounds import plan_round
from rlprof_tracking.switches.scratch import Scratch
from rlprof_tracking.switches.script import Script
from rlprof_tracking.switches.table import BY_NAME, SWITCHES, Found, Offer

LOG_NAME = "trial.jsonl"
#: A turn takes whole iterations until it has lasted this long.
_TURN_S = 0.12
#: More rounds would add little, so a script with short iterations is done early.
_MAX_ROUNDS = 40
#: A switch that may end the script joins after this share of the trial.
_RISKS_FROM = 0.65


class _SwitchTrial:
    def __init__(self, folder: Path, seconds: float, words: list[str]) -> None:
        self._log = folder / LOG_NAME
        self._seconds = seconds
        self._words = words
        self._began_s = time.perf_counter()
        self._pid = os.getpid()
        self._script = Script(words[0], lambda: self._end(by_script=True))
        self._iterations = Iterations(self._script.note_training, self._begin_iteration, self._blame_optimizer_switch)
        self._offers: dict[str, Offer] | None = None
        self._chance = random.Random()
        self._round = 0
        self._planned: list[list[str]] = []
        self._on: list[str] = []
        self._turned_on = contextlib.ExitStack()
        self._turn_began: tuple[float, int] | None = None  # the time and the work so far
        self._risked: list[str] = []

    def run(self) -> NoReturn:
        timer = threading.Timer(self._seconds, self._end, kwargs={"by_script": False})
        timer.daemon = True
        timer.start()
        try:
            self._run_script()
        except SystemExit as stop:
            if os.getpid() != self._pid:
                raise
            self._end(by_script=True, error=f"it exited with {stop.code!r}" if stop.code else None)
        except Exception as error:
            traceback.print_exc()
            self._end(by_script=True, error=self._blame_risky_switch(error))
        self._end(by_script=True)

    def _run_script(self) -> None:
        if self._words[0] == "-m":
            sys.argv = self._words[1:]
            runpy.run_module(self._words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = self._words
            sys.path[0] = str(Path(self._words[0]).resolve().parent)
            self._script.run()

    def _end(self, by_script: bool, error: str | None = None) -> NoReturn:
        """No `finally` or exit handler runs, in this process or in its children."""
        if os.getpid() == self._pid:
            log.write(self._log, log.Ended(by_script, error))
            if sys.platform != "win32" and os.getpgrp() == self._pid:
                os.killpg(self._pid, signal.SIGKILL)
        os._exit(0)

    # Turns

    @own_work
    def _begin_iteration(self, found: Found) -> None:
        if os.getpid() != self._pid:
            return
        if self._turn_began is not None:
            began_s, work = self._turn_began
            if time.perf_counter() - began_s < _TURN_S:
                return
            if found.on_gpu:
                found.torch.cuda.synchronize()
            turn = log.Turn(self._round, self._on, time.perf_counter() - began_s, self._iterations.work - work)
            log.write(self._log, turn)
        self._turned_on.close()
        if self._offers is None:
            self._offers = self._collect_offers(found)
        self._turn_on(self._next_turn(self._offers), self._offers)
        self._turn_began = (time.perf_counter(), self._iterations.work)

    def _collect_offers(self, found: Found) -> dict[str, Offer]:
        offers = {switch.name: offer for switch in SWITCHES if (offer := switch.offer(found))}
        for name, offer in offers.items():
            log.write(self._log, log.Offered(name, redact(offer.code)))
        return offers

    def _next_turn(self, offers: dict[str, Offer]) -> list[str]:
        if not self._planned:
            if self._round == _MAX_ROUNDS:
                self._end(by_script=False)
            self._round += 1
            progress = max((time.perf_counter() - self._began_s) / self._seconds, self._round / _MAX_ROUNDS)
            names = [name for name, offer in offers.items() if progress >= _RISKS_FROM or not offer.may_end_script]
            self._risked = [name for name in names if offers[name].may_end_script]
            self._planned = plan_round(names, self._chance)
        return [name for name in self._planned.pop() if name in offers]

    def _turn_on(self, names: list[str], offers: dict[str, Offer]) -> None:
        self._on = names
        for name in names:
            try:
                self._turned_on.enter_context(offers[name].turned_on())
            except Exception as error:
                self._give_up(name, error)

    # Switches that raise

    def _give_up(self, name: str, error: Exception) -> None:
        log.write(self._log, log.Unusable(name, redact(describe(error))))
        if self._offers is not None:
            self._offers.pop(name, None)

    def _blame_optimizer_switch(self, error: Exception) -> bool:
        """Returns whether one was on. It is off now, and this turn does not count."""
        suspects = [name for name in self._on if name in ("foreach", "fused") and name in (self._offers or ())]
        for name in suspects:
            self._give_up(name, error)
            self._turned_on.close()
        return bool(suspects)

    def _blame_risky_switch(self, error: Exception) -> str | None:
        """Returns the error's text if it is the script's own. What a switch has made may raise turns later."""
        suspects = [name for name in self._on if BY_NAME[name].effect == CHANGES_LEARNING] or self._risked
        if "nference" in str(error) and "inference_mode" in (self._offers or ()):
            suspects = ["inference_mode"]
        for name in suspects:
            self._give_up(name, error)
        return None if suspects else redact(describe(error))


def main() -> NoReturn:
    folder = Path(sys.argv[1])
    hide_patches(PatchSet(liftable=False))
    Scratch(folder).install()
    sys.modules["__rlprof_main__"] = sys.modules["__main__"]  # the script takes that name
    _SwitchTrial(folder, float(sys.argv[2]), sys.argv[3:]).run()


if __name__ == "__main__":
    main()
