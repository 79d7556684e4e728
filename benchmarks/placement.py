"""How long `rlprof place` takes to prove the best placement of 200 operations on 4 units.

    python benchmarks/placement.py [--ops 200] [--seeds 5] [--uneven-uses]

Each operation has 12 options. The operations form a chain with skip edges, as the layers of a network do. Some pairs
of units cannot exchange data, and the three accelerators have less capacity than the operations would like.
"""

import argparse
import random
import statistics
import time
from dataclasses import replace

import scipy.optimize  # noqa: F401  (loaded before the clock starts)

from rlprof_tracking.placement.choice import place
from rlprof_tracking.placement.costs import Costs, Edge, Op, Option

SLOWNESS = {"cpu": 3.0, "gpu": 1.0, "fpga": 1.3, "aie": 1.1}
#: relative time, typical error and relative use of capacity
PRECISIONS = {"fp32": (1.0, 0.0, 2), "bf16": (0.65, 0.012, 1), "fp16": (0.6, 0.008, 1)}


def make_op(name: str, rng: random.Random) -> Op:
    work = rng.lognormvariate(0, 1)
    size = rng.randint(5, 50)
    options = [
        Option(unit, precision, work * slow * factor * rng.uniform(0.5, 1.5), error * rng.uniform(0, 2), size * width)
        for unit, slow in SLOWNESS.items()
        for precision, (factor, error, width) in PRECISIONS.items()
    ]
    return Op(name, rng.choice([1, 4, 16]), tuple(options))


def make_costs(n_ops: int, seed: int) -> Costs:
    rng = random.Random(seed)
    ops = tuple(make_op(f"op{index}", rng) for index in range(n_ops))
    links = [(index - 1, index) for index in range(1, n_ops)]
    links += [(max(0, index - rng.randint(2, 10)), index) for index in range(2, n_ops, 2)]
    pairs = [(here, there) for here in SLOWNESS for there in SLOWNESS if here != there]
    edges = tuple(
        Edge(f"op{a}", f"op{b}", rng.choice([1, 4]), {p: rng.uniform(0.05, 0.5) for p in pairs if rng.random() > 0.1})
        for a, b in links
    )
    return Costs({unit: None if unit == "cpu" else 6 * n_ops for unit in SLOWNESS}, ops, edges, max_error=0.01)


def with_uneven_uses(costs: Costs) -> Costs:
    """Uses that are no round figures make the capacities harder to fill."""
    rng = random.Random(0)
    ops = [
        replace(op, options=tuple(replace(each, uses=each.uses * rng.uniform(0.9, 1.1)) for each in op.options))
        for op in costs.ops
    ]
    return replace(costs, ops=tuple(ops))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--uneven-uses", action="store_true")
    args = parser.parse_args()
    print("seed  edges  CPU time  proven  least full accelerator  time added by capacities")
    spent_s = []
    for seed in range(args.seeds):
        costs = make_costs(args.ops, seed)
        if args.uneven_uses:
            costs = with_uneven_uses(costs)
        start_s = time.process_time()
        result = place(costs, timeout_s=120)
        spent_s.append(time.process_time() - start_s)
        unlimited = place(replace(costs, units=dict.fromkeys(costs.units)))
        least_full = min(
            sum(each.uses for each in result.chosen.values() if each.unit == unit) / capacity
            for unit, capacity in costs.units.items()
            if capacity
        )
        print(
            f"{seed:4}  {len(costs.edges):5}  {spent_s[-1]:6.1f} s  {result.optimal!s:>6}  {least_full:22.1%}"
            f"  {result.time_ms / unlimited.time_ms - 1:24.1%}"
        )
    print(f"median {statistics.median(spent_s):.1f} s, longest {max(spent_s):.1f} s")


if __name__ == "__main__":
    main()
