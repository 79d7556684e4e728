"""The memory that an option uses, with a stand-in for CUDA's counters."""

import pytest
import torch

from rlprof_tracking.placement.op_costs import _MemoryPeak

MIB = 2**20


@pytest.mark.parametrize(("users_peak", "peak_after", "expected"), [(900, 900, 30), (110, 145, 45)])
def test_the_peak_is_found_without_a_reset_of_the_users(users_peak, peak_after, expected, monkeypatch):
    in_use = iter([100, 120, 130, 105])
    peaks = iter([users_peak, peak_after])
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: next(in_use) * MIB)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: next(peaks) * MIB)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: pytest.fail("it was reset"))
    values = torch.ones(3)
    with _MemoryPeak(torch.device("cuda")) as memory:
        values.neg().abs().sum()
    assert memory.mib() == expected
