"""Jobs that know nothing of the profiler but `phase`, and time themselves. Each leaves its truth in truth.json."""

import ctypes
import json
import multiprocessing as mp
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np

SECONDS = float(os.environ.get("JOB_SECONDS", "1"))


class Walk(gym.Env):
    """Each episode has 10 steps and a return of 10."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, work=0):
        self.work = work
        self.steps = 0
        self.slow_s = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        began = time.perf_counter()
        sum(number * number for number in range(self.work))  # the slow step
        self.slow_s += time.perf_counter() - began
        sum(number + number for number in range(self.work // 3))
        self.steps += 1
        self.age += 1
        return np.zeros(1, np.float32), 1.0, self.age == 10, False, {}


def episode(env):
    env.reset()
    for _ in range(10):
        env.step(0)


def learn(work=0):
    from rlprof_tracking import phase

    with phase("update"):
        sum(number * number for number in range(work))  # the slow update


def tree_cpu_s():
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def act(episodes, stop, results, work):
    env = Walk(work)
    began = time.perf_counter()
    while not stop.is_set():
        episode(env)
        episodes.put(None)
    results.put((env.steps, 100 * env.slow_s / (time.perf_counter() - began)))


def actors(kind, actor_work=20_000, learner_work=0):
    context = mp.get_context(None if kind == "thread" else kind)
    start, make_queue, event = (
        (threading.Thread, queue.Queue, threading.Event)
        if kind == "thread"
        else (context.Process, context.Queue, context.Event)
    )
    episodes, results, stop = make_queue(2), make_queue(), event()
    count = 1 if kind == "thread" else 2
    members = [start(target=act, args=(episodes, stop, results, int(actor_work))) for _ in range(count)]
    began, cpu_before_s = time.perf_counter(), tree_cpu_s()
    learn()
    for member in members:
        member.start()
    episodes.get()
    ends = time.perf_counter() + SECONDS
    while time.perf_counter() < ends:
        episodes.get()
        learn(int(learner_work))
    stop.set()
    while any(member.is_alive() for member in members):
        try:  # noqa: SIM105
            episodes.get(timeout=0.01)
        except queue.Empty:
            pass
    steps, slow_pct = zip(*(results.get() for _ in members), strict=True)
    cores = (tree_cpu_s() - cpu_before_s) / (time.perf_counter() - began)
    return {"steps": sum(steps), "slow_pct": np.mean(slow_pct), "cores": cores}


def score(_):
    episode(Walk(3000))
    return 10


def evaluate(_):
    return score(_)


def pool(kind, task="score"):
    pools = {
        "terminated": lambda: mp.get_context("fork").Pool(2),
        "short-lived": lambda: mp.get_context("fork").Pool(2, maxtasksperchild=1),
        "futures": lambda: ProcessPoolExecutor(2, mp.get_context("spawn")),
        "threads": lambda: ThreadPoolExecutor(2),
    }
    with pools[kind]() as workers:
        return {"steps": sum(sum(workers.map(globals()[task], range(16))) for _ in range(3))}


def pool_that_is_slow_to_report():
    """As on a machine that is overloaded."""
    from rlprof_tracking.job.mailbox import Mailbox

    post = Mailbox.post
    Mailbox.post = lambda *arguments: time.sleep(0.7) or post(*arguments)
    return pool("terminated")


def trainer():
    env = Walk(20_000)
    began = time.perf_counter()
    while time.perf_counter() < began + SECONDS:
        episode(env)
        learn()
    truth = {"steps": env.steps, "slow_pct": 100 * env.slow_s / (time.perf_counter() - began)}
    Path("truth.json").write_text(json.dumps(truth))


def in_a_thread():
    thread = threading.Thread(target=trainer)
    thread.start()
    thread.join()


def launcher():
    subprocess.run([sys.executable, __file__, "trainer"], check=True)


def seed():
    from rlprof_tracking import Profiler

    episode(Walk())  # as a check of the env
    with Profiler(verbose=0) as prof:
        episode(prof.watch_env(Walk(20_000)))
        time.sleep(0.4)


def seeds():
    for _ in range(3):
        subprocess.run([sys.executable, __file__, "seed"], check=True)


def with_evaluator():
    evaluator = mp.get_context("fork").Process(target=evaluate, args=[0])
    evaluator.start()
    trainer()
    evaluator.join()


def checks_its_env_and_evolves():
    episode(Walk())
    return {"steps": 10 + pool("terminated", "evaluate")["steps"]}


def _step_a_pool():
    envs = gym.vector.AsyncVectorEnv([Walk] * 2, context="fork")
    envs.reset()
    for _ in range(10):
        envs.step([0, 0])
    envs.close()


def child_with_a_pool(kind):
    child = mp.get_context(kind).Process(target=_step_a_pool)
    child.start()
    child.join()
    return {"steps": 20}


def _get_stuck(has_stepped):
    episode(Walk())
    has_stepped.set()
    ctypes.PyDLL(None).pause()  # which holds the GIL
    ctypes.PyDLL(None).sleep(1000)


def terminates_a_stuck_child():
    context = mp.get_context("fork")
    has_stepped = context.Event()
    child = context.Process(target=_get_stuck, args=[has_stepped])
    child.start()
    has_stepped.wait()
    episode(Walk())
    child.terminate()
    child.join()
    return {"status": child.exitcode}


def inherited_env():
    env = Walk()
    env.reset()
    if not (child := os.fork()):
        for _ in range(7):
            env.step(0)
        os._exit(3)
    return {"steps": 7, "status": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}


def lightning_with_a_loader():
    import lightning
    import torch

    class Episodes(torch.utils.data.IterableDataset):
        def __iter__(self):
            env = Walk()
            for _ in range(6):
                episode(env)
                yield torch.ones(1)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(max_epochs=1, barebones=True, accelerator="cpu")
    trainer.fit(Module(), torch.utils.data.DataLoader(Episodes(), num_workers=1))


def _serve(pipe):
    env = Walk()
    env.reset()
    while pipe.recv():
        pipe.send(env.step(0))


class Remote(Walk):
    def __init__(self):
        super().__init__()
        self.pipe, theirs = mp.Pipe()
        self.process = mp.get_context("fork").Process(target=_serve, args=[theirs])
        self.process.start()

    def step(self, action):
        self.pipe.send(True)
        return self.pipe.recv()


def remote_env():
    env = Remote()
    episode(env)
    env.pipe.send(False)
    env.process.join()
    return {"steps": 10}


def _misbehave(how):
    env = Walk(3000)
    for _ in range(20):
        episode(env)
    if how == "floods":
        for number in range(100):
            Path(os.environ["RLPROF_JOB"], f"{os.getpid()}-9{number:09d}.report").write_text("[" * number)
    else:
        os.kill(os.getpid(), signal.SIGKILL if how == "is killed" else signal.SIGSTOP)


def with_one_that(how):
    child = mp.get_context("fork").Process(target=_misbehave, args=[how])
    child.start()
    env = Walk(3000)
    for _ in range(100):
        episode(env)
        learn()
    time.sleep(0.5)
    if how == "hangs":
        from rlprof_tracking.live.launch import Launch

        Launch.current.end(None)
    child.kill()
    child.join()
    return {"steps": env.steps}


if __name__ == "__main__" and (truth := globals()[sys.argv[1]](*sys.argv[2:])):
    Path("truth.json").write_text(json.dumps(truth))
