"""A job that is laid out as verl's are, with verl's own timer and trackers. It sleeps in place of the GPU's work."""

import argparse
import json
import os
import time
from collections import Counter
from pathlib import Path

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

#: verl's timer, the phase, its length in beats, and the GPUs' utilisation
WORK = (("gen", "generation", 4, 30), ("update_actor", "update", 3, 90))


class Worker:
    def work(self, util_pct):
        card = Path(os.environ["CARDS"], f"card{os.environ['CUDA_VISIBLE_DEVICES']}")
        card.with_suffix(".new").write_text(str(util_pct))
        card.with_suffix(".new").replace(card)
        return card.name


class Trainer:
    def __init__(self, args, workers):
        self.args = args
        self.workers = workers
        self.total_training_steps = args.steps
        self.seconds = Counter()
        self.saved = []

    def spend(self, timings, name, phase, beats, util_pct):
        from verl.utils.debug import marked_timer

        began = time.perf_counter()
        with marked_timer(name, timings, color="red"):
            if self.workers:
                ray.get([worker.work.remote(util_pct) for worker in self.workers])
            time.sleep(beats * self.args.beat_s)
        self.seconds[phase] += time.perf_counter() - began

    def fit(self):
        from verl.utils.debug import marked_timer
        from verl.utils.tracking import Tracking

        args = self.args
        config = {"trainer": {"nnodes": 1, "n_gpus_per_node": 8, "save_freq": args.save_freq, "test_freq": 2}}
        logger = Tracking("project", "experiment", default_backend=args.logger, config=config)
        for step in range(1, args.steps + 1):
            is_last_step = step >= self.total_training_steps
            timings = {}
            with marked_timer("step", timings):
                for item in WORK:
                    self.spend(timings, *item)
                if args.save_freq > 0 and (is_last_step or step % args.save_freq == 0):
                    self.spend(timings, "save_checkpoint", "checkpoint", 0.1, 0)
                    self.saved.append(step)
            if step % 2 == 0:
                self.spend(timings, "testing", "eval", 4, 10)
            row = {f"timing_s/{name}": seconds for name, seconds in timings.items()}
            logger.log(data={**row, "critic/score/mean": step / 10}, step=step)
            if step == args.fail_at:
                raise RuntimeError("out of memory")
            if is_last_step:
                return {"steps": step, "saved": self.saved, "seconds": self.seconds}


class TaskRunner:
    def run(self, args):
        os.chdir(args.folder)
        # As verl does: a placement group for each node, and a part of a GPU for each worker.
        groups = [placement_group([{"CPU": 1, "GPU": 1, node: 0.01}]) for node in ("first", "second")]
        worker = ray.remote(Worker)
        workers = [
            worker.options(num_gpus=0.5, scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote()
            for group in groups
        ]
        cards = ray.get([worker.work.remote(0) for worker in workers])
        return {**Trainer(args, workers).fit(), "cards": cards, "users_hook": os.environ.get("USERS_HOOK")}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--address")
    parser.add_argument("--folder", default=os.getcwd())
    parser.add_argument("--logger", nargs="+", default=["console"])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--beat-s", type=float, default=0.02)
    parser.add_argument("--save-freq", type=int, default=-1)
    parser.add_argument("--fail-at", type=int)
    args = parser.parse_args()
    if args.address:
        variables = {name: os.environ[name] for name in ("MLFLOW_TRACKING_URI", "WANDB_DIR")}
        hook = {"worker_process_setup_hook": lambda: os.environ.update(USERS_HOOK="ran")}
        ray.init(address=args.address, runtime_env={"env_vars": variables, **hook})
        runner = ray.remote(TaskRunner).remote()
        result = ray.get(runner.run.remote(args))
    else:
        result = Trainer(args, []).fit()
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
