"""What an adapter says of a training loop as it begins."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlprof_tracking.job.member import Transport
from rlprof_tracking.live.writers import writers_in_scope
from rlprof_tracking.measure.gpu.devices import parse_devices


@dataclass
class Loop:
    framework: str = "loop"
    device: object = None  #: the model's, or its name; `None` if it is to be found out
    settings: Mapping[str, object] = field(default_factory=dict)  #: what is no number or text is left out
    #: By the id of a finding, what to change in this framework's words.
    advice: Mapping[str, str] = field(default_factory=dict)
    writers: Callable[[], Iterable[Any]] = tuple  #: the framework's TensorBoard writers and loggers
    #: Whether the loop is the script's own, so that its phases and evaluations are to be estimated.
    is_hand_written: bool = False
    warmup_needs_update: bool = True  #: if not, the first step is all the warm-up
    local_ranks: int | None = None
    #: For a framework that tells callbacks nothing when its training raises: the name of the function that is now
    #: under way and holds the loop. The run ends when that call does.
    within_call: str | None = None
    #: For the driver of a job whose processes are not alike: how their reports come.
    members: Transport | None = None
    #: It is such a process. It stores nothing, and its windows wait for `Hooks.report`.
    is_member: bool = False

    @property
    def is_child(self) -> bool:
        """Whether it is a member that no framework looks after."""
        return self.is_member and self.is_hand_written

    def all_writers(self) -> list[Any]:
        """A script's own loop does not say which it uses, so those in its variables are taken."""
        return [*(writers_in_scope() if self.is_hand_written else ()), *self.writers()]

    @property
    def devices(self) -> tuple[str, ...] | None:
        """As `parse_devices` gives them, also for a kind that the option does not take."""
        if self.device is None:
            return None
        name = str(self.device)
        return parse_devices(name) if name.startswith(("cpu", "cuda")) else (name,)
