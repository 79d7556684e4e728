"""The time and the error of an operation in each precision, and the time of moving weights between devices."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlprof_tracking.placement.apply import DTYPES, device_of, first_line, tensors_in
from rlprof_tracking.placement.costs import Op, Option
from rlprof_tracking.placement.isolation import DrawsInFp32, random_state_kept

_MIB = 2**20
_ROUNDS = 3


class Readout:
    """The outputs and gradients of one run, by the network that they belong to."""

    def __init__(self) -> None:
        self.outputs: dict[int, list[torch.Tensor]] = defaultdict(list)
        self.gradients: dict[int, list[torch.Tensor]] = defaultdict(list)

    def add_outputs(self, network: int, outputs: object) -> None:
        self.outputs[network] += [tensor.detach().to("cpu", copy=True) for tensor in tensors_in(outputs)]

    @contextmanager
    def watching_gradients(self, networks: Sequence[torch.nn.Module]) -> Iterator[None]:
        def keep(parts: list[torch.Tensor], gradient: torch.Tensor) -> None:
            parts.append(gradient.detach().to_dense().to("cpu", copy=True))

        by_weight: dict[int, list[list[torch.Tensor]]] = defaultdict(list)
        with ExitStack() as stack:
            for index, network in enumerate(networks):
                for weight in network.parameters():
                    if weight.requires_grad:
                        by_weight[index].append([])
                        stack.callback(weight.register_hook(functools.partial(keep, by_weight[index][-1])).remove)
            yield
        for index, weights in by_weight.items():  # in the order of the backward passes
            self.gradients[index] = tensors_in(list(itertools.zip_longest(*weights)))


@dataclass(frozen=True)
class Specimen:
    """A copy of an operation, set up on one device in one precision."""

    run: Callable[[], object]
    trace: Callable[[Readout], object]  #: runs it for its errors; may raise `FloatingPointError` on an overflow
    calls: float = 1  #: that one `run` makes


MakeSpecimen = Callable[[torch.device, str], AbstractContextManager[Specimen]]


def find_units(devices: Iterable[object] | None) -> dict[str, torch.device]:
    """By name: the devices given, or all that are present."""
    if devices is None:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        cuda = ["cuda"] if count == 1 else [f"cuda:{index}" for index in range(count)]
        devices = ["cpu", *cuda, *(["mps"] if torch.backends.mps.is_available() else [])]
    units = {
        str(unit): device_of(unit) for unit in ([devices] if isinstance(devices, (str, torch.device)) else devices)
    }
    if not units or any(device.type not in ("cpu", "cuda", "mps") for device in units.values()):
        raise ValueError(f"devices must name one or more of cpu, cuda and mps, not {list(units)}")
    return units


def capacity_mib(device: torch.device) -> float | None:
    """What is free on a CUDA device, and what this process holds there already."""
    if device.type != "cuda":
        return None
    return float((torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) // _MIB)


def relative_error(values: Sequence[torch.Tensor], references: Sequence[torch.Tensor]) -> float:
    """The norm of the difference over that of the references. Infinite if a value is not finite where FP32's is."""
    difference = size = 0.0
    # A line search may take another number of tries; its first ones are still comparable.
    for value, reference in zip(values, references, strict=False):
        if value.shape != reference.shape:
            return 1.0
        finite = reference.isfinite()  # masked logits are -inf in every precision
        value = value[finite].double()
        reference = reference[finite].double()
        if not value.isfinite().all():
            return math.inf
        difference += float((value - reference).square().sum())
        size += float(reference.square().sum())
    return math.sqrt(difference / size) if size else float(difference > 0)


@dataclass(frozen=True)
class Bench:
    units: Mapping[str, torch.device]
    seconds: float  #: for timing each option
    notes: list[str]

    def op(self, name: str, calls: float, make_specimen: MakeSpecimen) -> Op:
        options = [option for unit in self.units for option in self._options(name, unit, make_specimen)]
        if not options:
            raise ValueError(self.notes[-1])
        return Op(name, calls, tuple(options))

    def _options(self, name: str, unit: str, make_specimen: MakeSpecimen) -> list[Option]:
        device = self.units[unit]
        options = {}
        specimens = {}
        reference = None
        with ExitStack() as stack:
            for precision in DTYPES:
                try:
                    _check_autocast(device, precision)
                    memory = _MemoryPeak(device) if device.type == "cuda" else None
                    trace = Readout()
                    with random_state_kept([device]):  # each precision gets the same minibatch and the same noise
                        specimen = stack.enter_context(make_specimen(device, precision))
                        with memory or nullcontext(), DrawsInFp32():
                            specimen.trace(trace)
                        reference = reference or trace
                        option = _compare(unit, precision, trace, reference)
                        with memory or nullcontext():
                            specimen.run()  # the first run allocates, and picks kernels
                    options[precision] = replace(option, uses=memory.mib() if memory else None)
                    specimens[precision] = specimen
                except FloatingPointError:
                    if precision == "fp32":
                        raise ValueError(f"{name!r} gives values that are not finite even in FP32, on {unit}") from None
                    options[precision] = Option(unit, precision, ms=None, error=None, overflow=True)
                except RuntimeError as error:  # a missing kernel, or no memory left
                    self.notes.append(f"{name!r} could not run on {unit} in {precision}: {first_line(error)}")
                    if precision == "fp32":
                        return []
            times_ms = self._time(specimens, device)
        return [replace(option, ms=times_ms.get(precision)) for precision, option in options.items()]

    def _time(self, specimens: Mapping[str, Specimen], device: torch.device) -> dict[str, float]:
        """The median of each. They take turns, so that a busy moment of the machine does not fall on one alone."""
        samples_ms = defaultdict(list)
        for _, (precision, specimen) in itertools.product(range(_ROUNDS), specimens.items()):
            spent_ms = 0.0
            while not spent_ms or spent_ms < 1000 * self.seconds / _ROUNDS:
                took_ms = _timed_ms(specimen.run, device)
                samples_ms[precision].append(took_ms / specimen.calls)
                spent_ms += took_ms
        return {precision: statistics.median(samples) for precision, samples in samples_ms.items()}

    def transfers_ms(self, move: Callable[[torch.device], object], *ops: Op) -> dict[tuple[str, str], float]:
        """The median time of `move` for each ordered pair of the units on which any of `ops` can run."""
        units = [unit for unit in self.units if any(option.unit == unit for op in ops for option in op.options)]
        result = {}
        for source, target in itertools.permutations(units, 2):
            here = self.units[source]
            there = self.units[target]
            samples_ms = []
            for _ in range(2 * _ROUNDS + 1):
                move(here)
                samples_ms.append(_timed_ms(functools.partial(move, there), here, there))
            result[source, target] = statistics.median(samples_ms)
        return result


def _compare(unit: str, precision: str, trace: Readout, reference: Readout) -> Option:
    """Each output and each network's gradient counts by itself, so that a large one cannot hide a wrong one."""
    if trace is reference:
        everything = itertools.chain(*trace.outputs.values(), *trace.gradients.values())
        if any(tensor.isnan().any() for tensor in everything):
            raise FloatingPointError
    outputs = [
        relative_error([value], [wanted])
        for network, references in reference.outputs.items()
        for value, wanted in zip(trace.outputs[network], references, strict=False)
    ]
    gradients = [
        relative_error(trace.gradients[network], references)
        for network, references in reference.gradients.items()
        if references
    ]
    if not outputs:
        raise ValueError("the module must return a tensor, or tensors in a tuple, list or dict")
    error = max(outputs + gradients)
    if math.isinf(error):
        raise FloatingPointError
    return Option(unit, precision, None, error, output_error=max(outputs), gradient_error=max(gradients, default=None))


def _check_autocast(device: torch.device, precision: str) -> None:
    """Where autocast lacks a precision it only warns and runs in FP32, which would pass for no error."""
    if precision == "fp32":
        return
    one = torch.ones(1, 1, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autocast(device.type, dtype=DTYPES[precision]):
            if torch.nn.functional.linear(one, one).dtype != DTYPES[precision]:
                raise RuntimeError("this version of torch has no such autocast")


def _timed_ms(function: Callable[[], object], *devices: torch.device) -> float:
    _synchronize(devices)
    start_ns = time.perf_counter_ns()
    function()
    _synchronize(devices)
    return (time.perf_counter_ns() - start_ns) / 1e6


def _synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        elif device.type == "mps":
            torch.mps.synchronize()


class _MemoryPeak(TorchDispatchMode):  # type: ignore[misc]
    """The most memory that is in use on a CUDA device while it is entered, beyond what was when it was made.

    Torch's own peak is the user's, and could not be put back after a reset. So this looks after each operation, and
    takes torch's peak only if that rises. Below it, what a kernel frees again before it returns is not seen.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._held = torch.cuda.memory_allocated(device)
        self._users_peak = torch.cuda.max_memory_allocated(device)
        self._most = self._held

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._most = max(self._most, torch.cuda.memory_allocated(self._device))
        return result

    def mib(self) -> float:
        peak = torch.cuda.max_memory_allocated(self._device)
        most = peak if peak > self._users_peak else self._most
        return float(math.ceil((most - self._held) / _MIB))
