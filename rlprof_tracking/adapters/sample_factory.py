"""Sample Factory. Its workers are plain child processes, so all that we need to know is that the loops are its own."""

from __future__ import annotations

from rlprof_tracking.live.for_adapters import Adapter, Library, register

register(Adapter(Library(packages=("sample_factory",), has_training_loop=True)))
