"""A simulated driver behind pynvml's real names. Readings are whole numbers that average a recent stretch of time."""

import bisect
import ctypes
import itertools
import random
from types import SimpleNamespace
from unittest.mock import create_autospec

import pynvml

from rlprof_tracking.live import hooks

#: In ns: how often a reading changes, how long a stretch it averages, and how long before the change that ended.
COUNTERS = {
    "held": (10**9 // 6, 10**9 // 6, 0),
    "fresh": (1, 10**9 // 6, 0),
    "h200": (200_000_000, 100_000_000, 76_000_000),  # as measured on that card
}


class Card:
    knows_reserved_memory = True
    sm_share = None  #: of its SMs that a kernel uses; `None` on a card without GPM

    def __init__(self, clock, index, name="Simulated A"):
        self.clock, self.name, self.uuid = clock, name, f"GPU-{index}{index}aa-bb"
        self.times, self.busy = [0, clock.now], [0.0, 0.0]
        self.counter, self.mig, self.error, self.pids = "held", 0, None, []

    def work(self, ms, duty):
        self.times += [self.clock.now, self.clock.now + round(ms * 1e6)]
        self.busy += [self.busy[-1], self.busy[-1] + ms * 1e6 * duty]

    def busy_until(self, time):
        index = bisect.bisect_right(self.times, time)
        if index == len(self.times):
            return self.busy[-1]
        share = (time - self.times[index - 1]) / (self.times[index] - self.times[index - 1])
        return self.busy[index - 1] + share * (self.busy[index] - self.busy[index - 1])

    def rates(self):
        if self.error:
            raise pynvml.NVMLError(self.error)
        every, length, lag = COUNTERS[self.counter]
        end = self.clock.now // every * every - lag
        return SimpleNamespace(gpu=round(100 * (self.busy_until(end) - self.busy_until(end - length)) / length))

    def memory(self, version=None):
        if version and not self.knows_reserved_memory:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return SimpleNamespace(used=2_000_000_000 if version else 2_600_000_000)


def address(sample):
    return ctypes.cast(sample, ctypes.c_void_p).value


class Driver:
    def __init__(self, clock, monkeypatch):
        self.clock, self.cards = clock, [Card(clock, index) for index in range(3)]
        self.random, self.poll_due, self.open = random.Random(0), 0, 0
        self.samples, self.addresses = {}, itertools.count(8, 8)
        functions = {
            "nvmlInit": lambda: setattr(self, "open", self.open + 1),
            "nvmlShutdown": lambda: setattr(self, "open", self.open - 1),
            "nvmlDeviceGetCount": lambda: len(self.cards),
            "nvmlDeviceGetHandleByIndex": lambda index: self.cards[index],
            "nvmlDeviceGetHandleByUUID": self.by_uuid,
            "nvmlDeviceGetName": lambda card: card.name,
            "nvmlDeviceGetUUID": lambda card: card.uuid,
            "nvmlDeviceGetMigMode": lambda card: [card.mig, card.mig],
            "nvmlDeviceGetUtilizationRates": Card.rates,
            "nvmlDeviceGetMemoryInfo": Card.memory,
            "nvmlDeviceGetTotalEnergyConsumption": lambda card: clock.now * 200 // 10**6,  # 200 W
            "nvmlDeviceGetComputeRunningProcesses": lambda card: [SimpleNamespace(pid=pid) for pid in card.pids],
            "nvmlDeviceGetGraphicsRunningProcesses": lambda card: [],
            "nvmlGpmQueryDeviceSupport": lambda card: pynvml.c_nvmlGpmSupport_t(1, card.sm_share is not None),
            "nvmlGpmSampleAlloc": self.allocate_sample,
            "nvmlGpmSampleFree": lambda sample: self.samples.pop(address(sample)),
            "nvmlGpmSampleGet": self.take_sample,
            "nvmlGpmMigSampleGet": lambda card, instance, sample: self.take_sample(card, sample),
            "nvmlGpmMetricsGet": self.answer,
            "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda card: card,
            "nvmlDeviceGetGpuInstanceId": lambda card: 7,
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, name, create_autospec(getattr(pynvml, name), side_effect=function))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)

    def by_uuid(self, uuid):
        for card in self.cards:
            if card.uuid == uuid:
                return card
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def allocate_sample(self):
        sample = ctypes.cast(next(self.addresses), pynvml.c_nvmlGpmSample_t)
        self.samples[address(sample)] = None
        return sample

    def take_sample(self, card, sample):
        self.samples[address(sample)] = (self.clock.now, card.busy_until(self.clock.now) * card.sm_share)

    def answer(self, query):
        (first_ns, first), (second_ns, second) = (self.samples[address(s)] for s in (query.sample1, query.sample2))
        assert (query.version, query.numMetrics, query.metrics[0].metricId) == (1, 1, 2)  # 2 is SM utilisation
        assert second_ns - first_ns > 100_000_000
        query.metrics[0].value = 100 * (second - first) / (second_ns - first_ns)

    def spend(self, ms, *duties):
        """Moves the clock on, with the monitor looking at the GPUs as often as it really would."""
        for card, duty in zip(self.cards, duties, strict=False):
            card.work(ms, duty)
        end = self.clock.now + round(ms * 1e6)
        while self.poll_due < end:
            self.clock.now = max(self.poll_due, self.clock.now)
            for running in hooks.running.values():
                running.run._monitor.tick()
            self.poll_due = self.clock.now + int(self.random.uniform(0.1, 0.2) * 1e9)
        self.clock.now = end
