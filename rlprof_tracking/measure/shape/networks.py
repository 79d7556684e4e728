"""Follows the calls of torch's modules during one look. It keeps numbers and ids, and never a module or a tensor."""

from __future__ import annotations

import sys
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rlprof_tracking.measure.patch.hiding import own_work
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.measure.sampler.frames import own_line
from rlprof_tracking.measure.stacks import outwards
from rlprof_tracking.measure.timing.stopwatch import Stopwatch
from rlprof_tracking.records.interruptions import ignoring, is_from_handler
from rlprof_tracking.records.shape import ACTING, LOOPED, REPEATED, REREAD, Rounds, line_key

#: So many of a tensor's numbers tell it from another.
_FINGERPRINT_SIZE = 48
#: A sequence is being reread once it has grown so many times in a row.
_LEAST_GROWTHS = 3


class GraphMark:
    """Lives as long as the autograd graph into which it is put."""


@dataclass
class _Call:
    """Of one module, with all that it calls."""

    module: int  #: its id
    began_ns: int
    learns: bool  #: gradients are being recorded
    inputs: object = None  #: their fingerprint, if one was taken
    time_ns: int = 0
    rows: int = 0  #: as its first layer saw them; 0 if it has no layer with weights
    is_recurrent: bool = False
    is_reread: bool = False
    repeated_ns: Counter[str] = field(default_factory=Counter)  #: by line
    where: str = ""


@dataclass
class _Round:
    calls: list[_Call] = field(default_factory=list)  #: the outermost
    counts: Counter[int] = field(default_factory=Counter)  #: by module, at any depth
    results: set[object] = field(default_factory=set)
    multiplies: int = 0
    outputs: int = 0
    graph: weakref.ref[GraphMark] | None = None


class NetworkCalls:
    """`around` is the patch for `Module._call_impl`.

    Args:
        called_twice: The ids of modules that some round has called twice. Only their inputs are compared, as that is
            the dearest part of a look. It is added to.
    """

    def __init__(self, torch: Any, stopwatch: Stopwatch, called_twice: set[int]) -> None:
        self.count = 0
        self.own_ns = 0
        self.largest_layer = 0  #: the most multiplications in one call of a layer
        self.graph: weakref.ref[GraphMark] | None = None
        self.error: Exception | None = None  #: of ours, kept from the training loop
        self._torch = torch
        self._stopwatch = stopwatch
        self._called_twice = called_twice
        self._open: list[_Call] = []
        self._round = _Round()
        self._sequences: dict[int, tuple[tuple[int, ...], int]] = {}  # by module: its last input's shape, and growths

    def around(self, original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = self._begin(module, (*args, *kwargs.values()))
        if call is None:
            return original(module, *args, **kwargs)
        result = None
        try:
            result = original(module, *args, **kwargs)
            return result
        finally:
            self._end(call, module, result)

    @own_work
    def _begin(self, module: Any, arguments: tuple[Any, ...]) -> _Call | None:
        place = self._stopwatch.section.place
        # A backward pass runs checkpointed layers again on purpose, and a network in an env is part of the env.
        if self.error or place.part == "backward" or place.in_step or self._torch.jit.is_tracing():
            return None
        now_ns = time.perf_counter_ns()
        self.count += 1
        call = _Call(id(module), now_ns - self.own_ns, self._torch.is_grad_enabled())
        try:
            if call.module in self._called_twice:
                call.inputs = self._fingerprint(arguments)
            if not self._open:
                call.is_reread = self._grows(call.module, arguments)
        except Exception as error:
            self._keep(error)
        self._open.append(call)
        self.own_ns += time.perf_counter_ns() - now_ns
        return call

    @own_work
    def _end(self, call: _Call, module: Any, result: Any) -> None:
        now_ns = time.perf_counter_ns()
        call.time_ns = now_ns - self.own_ns - call.began_ns
        self._open.pop()
        try:
            self._count_layer(call, module, result)
            if call.rows:
                self._note_repeat(call, result)
                self._hand_on(call, result)
        except Exception as error:
            self._keep(error)
        self.own_ns += time.perf_counter_ns() - now_ns

    def _keep(self, error: Exception) -> None:
        """`Faults.guard` would cost too much in each call of a module."""
        if is_from_handler(error):
            raise error
        self.error = error.with_traceback(None)

    def _tensors(self, values: Iterable[Any]) -> list[Any]:
        """Plain ones only, since a subclass could run any code. Also those one level down in a container."""
        found = []
        for value in values:
            inner = (
                dict.values(value) if isinstance(value, dict) else value if type(value) in (tuple, list) else [value]
            )
            found += [item for item in inner if type(item) is self._torch.Tensor and not item.is_nested]
        return found

    def _count_layer(self, call: _Call, module: Any, result: Any) -> None:
        nn = self._torch.nn
        if not module._parameters or not (tensors := self._tensors([result])):
            return
        output = tensors[0]
        size = output.numel()
        inputs_each = 0
        if isinstance(module, nn.modules.conv._ConvNd):
            inputs_each = module.in_channels // module.groups * self._torch.Size(module.kernel_size).numel()
            call.rows = len(output) if output.ndim > len(module.kernel_size) + 1 else 1
        elif isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
            inputs_each = 4 * (module.input_size + module.hidden_size)
            call.rows = size // module.hidden_size
            call.is_recurrent = True
        elif size and output.ndim:
            call.rows = call.rows or size // output.shape[-1]
            if not isinstance(module, nn.Embedding):  # a linear layer, attention, or somebody's own kind of either
                matrices = [weights for weights in module._parameters.values() if getattr(weights, "ndim", 0) >= 2]
                inputs_each = sum(weights.numel() for weights in matrices) // output.shape[-1]
        self._round.outputs += size
        self._round.multiplies += size * inputs_each
        self.largest_layer = max(self.largest_layer, size * inputs_each)

    def _fingerprint(self, values: Iterable[Any]) -> object:
        """Some numbers of each tensor. On a GPU reading them would wait for it, so there its identity stands in."""
        prints: list[object] = []
        for tensor in self._tensors(values):
            with ignoring(RuntimeError):  # it has no numbers of its own, as under vmap
                if tensor.is_cpu:
                    numbers = tensor.detach().flatten()[:: tensor.numel() // _FINGERPRINT_SIZE | 1].tolist()
                    prints.append((tensor.shape, *numbers))
                else:
                    prints.append((tensor.shape, tensor._version, _Same(tensor)))
                continue
            return None
        return tuple(prints) or None

    def _note_repeat(self, call: _Call, result: Any) -> None:
        """The result must be the same too, or dropout and noisy layers would count."""
        self._round.counts[call.module] += 1
        if self._round.counts[call.module] == 2:
            self._called_twice.add(call.module)
        if call.inputs is None:
            return
        on_cpu = [tensor for tensor in self._tensors([result]) if tensor.is_cpu]
        key = (call.module, call.inputs, self._fingerprint(on_cpu))
        call.inputs = None
        if key in self._round.results:
            call.repeated_ns = Counter({_calling_line(): call.time_ns})
        self._round.results.add(key)

    def _grows(self, module: int, arguments: tuple[Any, ...]) -> bool:
        tensors = self._tensors(arguments)
        shape = tuple(tensors[0].shape) if tensors else ()
        before, growths = self._sequences.get(module, ((), 0))
        changes = [now - earlier for now, earlier in zip(shape, before, strict=False) if now != earlier]
        growths = growths + 1 if changes == [1] else 0
        self._sequences[module] = (shape, growths)
        return growths >= _LEAST_GROWTHS

    def _hand_on(self, call: _Call, result: Any) -> None:
        if self._open:
            outer = self._open[-1]
            outer.rows = outer.rows or call.rows
            outer.is_recurrent |= call.is_recurrent
            if call.repeated_ns:
                outer.repeated_ns.update(call.repeated_ns)
            return
        if self._round.counts[call.module] > 1 or call.is_reread:
            call.where = _calling_line()
        self._round.calls.append(call)
        if call.learns and self.graph is None and self._round.graph is None:
            self._mark_graph(result)

    def _mark_graph(self, result: Any) -> None:
        for tensor in self._tensors([result]):
            if tensor.grad_fn is not None:
                mark = tensor.grad_fn.metadata["rlprof"] = GraphMark()
                self._round.graph = weakref.ref(mark)
                return

    def end_round(self, stage: str) -> Counter[str]:
        """Its amounts, as `Window.shape` holds them."""
        ended = self._round
        self._round = _Round()
        if stage != ACTING:  # a graph that is made while acting is rightly kept until the update
            self.graph = self.graph or ended.graph
        by_network: defaultdict[int, list[_Call]] = defaultdict(list)
        amounts: Counter[str] = Counter()
        for call in ended.calls:
            if call.is_reread:
                amounts[line_key(stage, REREAD, call.where)] += call.time_ns
            else:
                by_network[call.module].append(call)
            amounts.update({line_key(stage, REPEATED, where): ns for where, ns in call.repeated_ns.items()})
        for calls in by_network.values():
            # A recurrent network has to take one step after the other.
            if len(calls) > 1 and (stage == ACTING or not calls[0].is_recurrent):
                amounts[line_key(stage, LOOPED, calls[-1].where)] += sum(call.time_ns for call in calls)
        batches = [[call for call in calls if call.learns or stage == ACTING] for calls in by_network.values()]
        busiest = max(batches, key=lambda calls: (len(calls), sum(call.rows for call in calls)), default=[])
        most_called = max(by_network.values(), key=len, default=[])
        sums = Rounds(
            rounds=1,
            batches=int(bool(busiest)),
            batch_rows=sum(call.rows for call in busiest),
            calls=len(most_called),
            rows=sum(call.rows for call in most_called),
            network_ns=sum(call.time_ns for call in ended.calls),
            multiplies=ended.multiplies,
            outputs=ended.outputs,
        )
        amounts.update(sums.to_shape(stage))
        return amounts


class _Same:
    """Equal for one and the same tensor, while it lives. A later one may get the same address."""

    def __init__(self, tensor: object) -> None:
        self._tensor = weakref.ref(tensor)

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._tensor() is not None and self._tensor() is other._tensor()


def _calling_line() -> str:
    return own_line(outwards(sys._getframe()))
