"""Notices large JAX arrays that are replaced by new ones, as when a jitted function copies an argument to change it."""

from __future__ import annotations

import sys

from rlprof_tracking.measure import host

_LARGE_BYTES = 2_000_000
#: With more arrays than this, going through them would cost too much.
_MAX_ARRAYS = 2000


class LargeArrays:
    """On the CPU only: asking for an array's address waits for its computation, which on a GPU would stall the loop."""

    def __init__(self) -> None:
        self._addresses: dict[object, set[int]] = {}  # by shape and type

    @staticmethod
    def can_be_seen() -> bool:
        return list(host.started_jax_backends()) == ["cpu"]

    def replaced_bytes(self) -> int:
        """Since the last call. An array that was donated keeps its address."""
        before = self._addresses
        self._addresses = {}
        arrays = sys.modules["jax"].live_arrays()
        if len(arrays) > _MAX_ARRAYS:
            return 0
        sizes: dict[object, int] = {}
        for array in arrays:
            if array.size * array.dtype.itemsize >= _LARGE_BYTES and len(array.devices()) == 1:
                kind = (array.shape, array.dtype)
                sizes[kind] = array.nbytes
                self._addresses.setdefault(kind, set()).add(array.unsafe_buffer_pointer())
        new = {kind: addresses - before[kind] for kind, addresses in self._addresses.items() if kind in before}
        return sum(sizes[kind] * len(addresses) for kind, addresses in new.items())
