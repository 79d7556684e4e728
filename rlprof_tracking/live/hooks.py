"""`Hooks`: the calls by which an adapter says what a framework's functions mean."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from threading import get_ident
from typing import Any

from rlprof_tracking.job.member import Report
from rlprof_tracking.job.ranks import find_rank
from rlprof_tracking.live import chunks, pauses
from rlprof_tracking.live.exits import status_after
from rlprof_tracking.live.live_run import LiveRun
from rlprof_tracking.live.loop import Loop
from rlprof_tracking.live.options import OptionArguments, Options, check_options
from rlprof_tracking.live.session import Inheritance, Session
from rlprof_tracking.live.states import State
from rlprof_tracking.live.trials import current_trial
from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.envs.search import outermost_layer
from rlprof_tracking.measure.envs.watched_env import WatchedEnv
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.references import Reference
from rlprof_tracking.measure.patch.stubs import Around, Original
from rlprof_tracking.measure.timing.cpu_use import Floats
from rlprof_tracking.measure.timing.phases import NamedSpans, Phase
from rlprof_tracking.measure.timing.spans import Span
from rlprof_tracking.measure.timing.stopwatch import Section, Stopwatch
from rlprof_tracking.measure.timing.timers import Timers, no_stopwatch

#: By training thread, the innermost hooks that have been started.
running: dict[int, Hooks] = {}
#: Told of every start, before anything is patched.
on_start: list[Callable[[Hooks], None]] = []

#: The tasks of `now_and_then` take at most this share of the time.
_TASK_SHARE = 0.001
_MISSING = object()


class Hooks:
    """What an adapter says of a framework's training. All that it asks for ends with `end`.

    ```python
    with hooks.start(Loop("toy")):
        hooks.watch_env(trainer.env)
        hooks.time(trainer, {"act": Span("inference"), "learn": Span("update", updates=1)})
    trainer.train(until=hooks.should_stop)
    hooks.end()
    ```

    A method is named by a path of attributes, such as "agent.buffer.add". A path that leads through `None` is no part
    of this set-up. One that is not there costs a note, unless it ends in "?".

    The attributes `run`, `timers`, `marked`, `subject` and `is_asked` are for `live` alone.
    """

    clock = Clock()

    def __init__(self, options: Options | OptionArguments) -> None:
        """Raises for a bad option. After that, a fault of ours or of a tracker is one warning."""
        self.run = LiveRun(options if isinstance(options, Options) else check_options(options), self.clock)
        self.timers = Timers()
        self.marked = NamedSpans(self.note)
        self.subject: Reference | None = None  #: the model that is trained
        self.is_asked = False  #: whether the loop reads `should_stop`
        self._session: Session | None = None
        # Apart, since a set has one patch for a method.
        self._timing = PatchSet()
        self._others = PatchSet()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for each rank that a framework starts, has the options and has not started."""
        return Hooks, (self.run.options,)

    # Starting and ending

    @contextlib.contextmanager
    def start(self, loop: Loop, provisional: bool = False) -> Iterator[None]:
        """Profile this thread from the end of the block, in which the adapter says what to measure.

        Args:
            provisional: Nothing is stored until `keep` is called or the run ends.
        """
        if self._session is not None:  # a loop that was left without a word
            self.run.end("interrupted")
        for tell in on_start:
            tell(self)
        for other in list(running.values()):
            other._let_thread_go()
        run = self.run = self._run_to_continue(loop)
        self.timers.adopt = self._adopt_thread
        self._take(run.prepare(loop, self.timers, self.marked))
        run.after_session.append(functools.partial(self._hand_back, get_ident(), running.get(get_ident())))
        if self.subject is not None and (model := self.subject()) is not None:
            run.after_session.append(functools.partial(chunks.remember, model, run.publisher))
        running[get_ident()] = self
        try:
            with self.guard("attach to the training loop", note=True):
                yield
            with self.guard("start the profiler"):
                run.start(provisional)
        except BaseException as error:
            run.end(status_after(error))
            raise

    def _run_to_continue(self, loop: Loop) -> LiveRun:
        """A loop that trains in chunks or in short calls may bring a new callback for each."""
        run = self.run
        model = self.subject and self.subject()
        trial = None
        with run.faults.guard("find the study's trial"):
            trial = None if loop.is_member else current_trial()
        if trial is not run.trial and run.state is not State.NEW:  # one callback serves all the trials
            run = LiveRun(run.options_given, self.clock)
        run.join(trial)
        if trial is None and model is not None and run.state is State.NEW and find_rank()[0] == 0:
            with run.faults.guard("join the trackers", ours=False):
                if (options := chunks.carried_on(model, run.options, loop.all_writers)) is not run.options:
                    run = LiveRun(options, self.clock)
        paused: LiveRun | None = pauses.paused.get(run.options.run_dir)
        if paused is not None and paused.options == run.options:
            return paused
        if paused is not None:
            paused.complete_pause()
        return run if run.session is None else LiveRun(run.options, self.clock)

    def _take(self, session: Session) -> None:
        self._session = session
        session.patch_sets += [self._timing, self._others]

    def _adopt_thread(self) -> Stopwatch | None:
        """Beside several runs, nobody knows which a thread works for."""
        session = self._session
        if session is None or session.threads is None or not session.has_started or list(running.values()) != [self]:
            return None
        with self.guard("measure a side thread", note=True):
            self.run.on_new_thread()
            return session.threads.adopt()
        return None

    def _let_thread_go(self) -> None:
        if (session := self._session) is not None and session.threads is not None:
            session.threads.let_go(get_ident())

    def forget_in_child(self) -> Inheritance | None:
        session = self._session
        self._session = None
        return None if session is None else session.inheritance()

    def _hand_back(self, thread: int, outer: Hooks | None) -> None:
        self._session = None
        self.timers.adopt = no_stopwatch
        if running.get(thread) is self:
            del running[thread]
            if outer is not None and outer.is_running:
                running[thread] = outer

    def keep(self) -> None:
        """End the provisional time, and join the trackers that the framework has opened by now."""
        self.run.join_trackers()
        self.run.keep()

    def end(self, error: BaseException | None = None) -> None:
        """Call this before the framework closes its trackers. It is safe to call again, and from any thread."""
        if self._session is not None:
            self.run.end(status_after(error))

    @property
    def is_running(self) -> bool:
        return self._session is not None

    def on_end(self, act: Callable[[], object]) -> None:
        """Call `act` at the end, before the last window closes."""
        self._started.on_end.append(act)

    def should_stop(self) -> bool:
        """Whether a budget or an alert asks training to end. Ranks must all ask equally often."""
        self.is_asked = True
        return self._session is not None and self.run.should_stop()

    def before_step(self) -> None:
        """For steps that no watched env sees. It raises `SystemExit` if that is how this loop is to be stopped."""
        if self._session is not None and (exit_if_due := self._session.envs.records.before_step) is not None:
            exit_if_due()

    # Timing

    def time(self, root: object, spans: Mapping[str, Span], ends_on_error: bool = False) -> None:
        """Book the calls of the methods at these paths.

        Args:
            ends_on_error: The framework calls them itself, and tells callbacks nothing if they raise.
        """
        for path, span in spans.items():
            timer = self.timers.timer(span)
            around = self._ending_on_error(timer) if ends_on_error else timer
            self._patch(self._timing, root, path, around, f"that part of {span.phase} is not timed")

    def time_function(self, function: object, span: Span) -> bool:
        """The same for this thread's calls of a function, by whatever name they reach it. Returns whether it is one."""
        return self._timing.function(function, self.timers.timer(span))

    def phase(self, span: Span) -> Phase:
        """A context manager."""
        return Phase(self.timers, span)

    def _ending_on_error(self, timer: Around) -> Around:
        stopwatch = self._started.stopwatch

        def around(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return timer(original, *args, **kwargs)
            except BaseException as error:
                if stopwatch.section is stopwatch.root:  # further in, the user's own code may still catch it
                    self.end(error)
                raise

        return around

    # Acting around the framework's calls

    def around(self, root: object, path: str, around: Around, what: str) -> bool:
        """Call `around(original, *arguments)` in place of a method. Returns whether there is such a method.

        Args:
            what: Completes "the profiler cannot ...".
        """
        return self._patch(self._others, root, path, around, f"the profiler cannot {what}")

    def before(self, root: object, path: str, act: Callable[[], object], what: str) -> bool:
        """As `around`, to call `act` before each call."""

        def around(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            with self.guard(what):
                act()
            return original(*args, **kwargs)

        return self.around(root, path, around, what)

    def after(self, root: object, path: str, listen: Callable[..., object], what: str) -> bool:
        """As `around`, to call `listen(result, *arguments)` after each call."""

        def around(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with self.guard(what, note=True):
                listen(result, *args[1:], **kwargs)
            return result

        return self.around(root, path, around, what)

    def _patch(self, patches: PatchSet, root: object, path: str, around: Around, loss: str) -> bool:
        *owners, name = path.removesuffix("?").split(".")
        target = root
        for owner in owners:
            target = None if target is None else getattr(target, owner, _MISSING)
        is_there = target is not None and patches.method(target, name, around)
        if not is_there and target is not None and not path.endswith("?"):
            self.note(f"this version of {type(root).__name__} has no {path}, so {loss}")
        return is_there

    def now_and_then(self, act: Callable[[], object]) -> None:
        """Call `act` on the training thread, between spans, up to twice a second and as seldom as its cost demands."""
        due_s = 0.0

        def task(entering: Section) -> bool:
            nonlocal due_s
            if (began_s := self.clock.now()) >= due_s and self.is_running:
                with self.guard("follow the training loop", note=True):
                    act()
                due_s = began_s + (self.clock.now() - began_s) / _TASK_SHARE
            return False

        self._started.stopwatch.tasks.append(task)

    # Envs and counts

    def watch_env(
        self, env: Any, only_step: bool = False, is_read: bool = True, is_called: bool = False
    ) -> WatchedEnv | None:
        """Time its steps, resets and layers. `None` if it cannot be watched.

        Args:
            only_step: No other thread is using it now, and the loop never calls `step_async` and `step_wait`.
            is_read: Also count its steps and sum its rewards.
            is_called: A call of it is under way. The wrappers through which that came are watched with it.
        """
        envs = self._started.envs
        if is_called:
            return envs.find(env) or envs.watch(outermost_layer(env), only_step, is_read)
        return envs.watch(env, only_step, is_read)

    def forget_env(self, env: Any) -> None:
        """For an env that the loop has replaced."""
        self._started.envs.forget(env)

    def is_evaluating(self, by_names: bool = False) -> bool:
        """With `by_names`, also within a function that is named like an evaluation. That walks the stack."""
        if (session := self._session) is None:
            return False
        guess = session.envs.records.guess
        return session.is_evaluating() or bool(by_names and guess and guess.is_under_way())

    def add(self, what: str, amount: int) -> None:
        """Count "env_steps", "updates", "tokens" or "token_slots" (see `Window`), in place of envs and timers."""
        self._started.counts.add(what, amount)

    def count(self, what: str, total: Callable[[], float]) -> None:
        """The same from the framework's own running total. "buffer_bytes" is how full its replay buffer is.

        "batches" stand for env steps unless a member of the job, such as a loader's worker, turns out to step an env.
        """
        self._started.counts.follow(what, total)

    def episodes(self, returns: Sequence[float] | Floats, unless_envs_tell: bool = False) -> None:
        """Record the returns of the training episodes that ended at one step, in place of those of watched envs.

        Args:
            unless_envs_tell: Only if the envs' rewards cannot be read, as on a GPU.
        """
        session = self._session
        if session is None or self.is_evaluating() or (unless_envs_tell and session.returns.has_heard_envs):
            return
        session.returns.add_from_framework(returns)

    def progress(self, step: int | None, unit: str, remaining: float) -> None:
        """The framework's own step, if it has one, and how many more "env_steps" or "updates" it means to make."""
        self.run.publisher.aim(step, unit, remaining)

    def report(self) -> Report:
        """For a member of a job: what it has measured since the last call."""
        self.run.flush()
        return self._started.report()

    # Faults

    def guard(self, action: str, note: bool = False) -> contextlib.AbstractContextManager[None]:
        """An error in the block becomes one warning that says "could not <action>"."""
        return self.run.faults.guard(action, note=note)

    def note(self, message: str, quietly: bool = False) -> None:
        """Keep with the run why something cannot be measured, and unless `quietly`, warn of it."""
        self.run.faults.note(message, quietly)

    @property
    def _started(self) -> Session:
        if self._session is None:
            raise RuntimeError("the profiler is not running")
        return self._session


class GuestHooks(Hooks):
    """For a framework that trains within a `Profiler`. It joins that run and leaves it, but does not end it."""

    def __init__(self, owner: Hooks) -> None:
        super().__init__(owner.run.options)
        self.run = owner.run
        self.timers = owner.timers
        self._on_end: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def start(self, loop: Loop, provisional: bool = False) -> Iterator[None]:
        session = self.run.session
        assert session is not None
        self._take(session)
        session.on_end.append(self._leave)
        with self.guard("attach to the training loop", note=True):
            session.take_guest(loop)
            self.run.publisher.is_between_trainings = False
            self.run.join_trackers()
            yield

    def on_end(self, act: Callable[[], object]) -> None:
        self._on_end.append(act)

    def end(self, error: BaseException | None = None) -> None:
        if (session := self._session) is None:
            return
        session.on_end.remove(self._leave)
        with self.guard("reach the trackers"), self.phase(Span("logging", counted=False)):
            self._leave()
            self.run.publisher.is_between_trainings = True
            self.run.catch_up()

    def _leave(self) -> None:
        session = self._started
        while self._on_end:
            self._on_end.pop()()
        self._session = None
        for patches in (self._timing, self._others):
            session.patch_sets.remove(patches)
            patches.undo()
        session.part_from_guest()
