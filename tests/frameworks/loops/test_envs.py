"""EnvPool and gymnax, which have no trainer: the loop is the script's own."""

import functools

import cloudpickle
import envpool
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlprof_tracking import Alert, Budget, Profiler, phase
from tests.frameworks.loops import with_envpool, with_gymnax, with_tianshou
from tests.frameworks.scripts import SMALL_BUDGET, check_counts, check_shares, profiled, scalars, under_rlprof_run
from tests.planted import Stopwatch, only_run, real_clock, shares

LOOPS = {
    "envpool": (with_envpool, {}),
    "envpool async": (with_envpool, {"is_async": True}),
    "gymnax": (with_gymnax, {}),
    "gymnax without jit": (with_gymnax, {"way": "vmap"}),
}
each = pytest.mark.parametrize(("script", "settings"), LOOPS.values(), ids=list(LOOPS))


@real_clock
@pytest.mark.parametrize(
    ("script", "costs"),
    [(with_envpool, {"step_ms": 15}), (with_gymnax, {"step_ms": 40, "update_ms": 700})],
    ids=["envpool", "gymnax"],
)
def test_an_unmodified_script(script, costs):
    result, summary = under_rlprof_run(script, "--quiet", **costs)
    check_shares(result, summary)
    check_counts(result, summary)
    logged = scalars("logs")
    assert logged["rlprof/steps_per_s"][-1][0] == logged["episodes"][-1][0] == result["steps"]
    assert (summary["updates"], summary["notes"]) == (6, [])
    assert result["weights"] == script.train(Stopwatch())["weights"]


@each
def test_inside_a_profiler(script, settings):
    result, summary = profiled(lambda: script.train(Stopwatch(), **settings))
    check_counts(result, summary)
    assert {"env_step", "update"} <= shares(summary).keys()
    assert (summary["updates"], summary["notes"]) == (6, [])


@pytest.mark.parametrize(
    ("script", "settings", "options"),
    [
        (*LOOPS["envpool"], {"budget": Budget(wall_hours=SMALL_BUDGET)}),
        (*LOOPS["envpool async"], {"alerts": Alert("steps_per_s > 0", stop=True), "interval_s": 0.2}),
        (*LOOPS["gymnax"], {"budget": Budget(wall_hours=SMALL_BUDGET)}),
    ],
)
def test_a_stop_ends_the_script_as_by_exit(script, settings, options, monkeypatch, warnings_of):
    monkeypatch.setattr("rlprof_tracking.live.stopping.GRACE_S", 0)
    with pytest.raises(SystemExit):
        profiled(lambda: script.train(Stopwatch(), iterations=10**6, **settings), **options)
    assert (only_run().summary()["status"], len(warnings_of("as by sys.exit()"))) == ("stopped", 1)


# EnvPool


def test_a_pools_steps_under_eval_do_not_count():
    envs, actions = envpool.make_gymnasium("CartPole-v1", num_envs=4), np.zeros(4, int)
    with Profiler(verbose=0) as prof:
        envs.reset()
        envs.step(actions)
        with phase("eval"):
            envs.step(actions)
    assert prof.summary()["env_steps"] == 4


def test_a_pools_steps_count_once_under_a_framework_that_counts_them_too():
    envs = envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=0)
    with Profiler(verbose=0) as prof:
        envs.reset()
        trainer, _ = with_tianshou.make_trainer(Stopwatch(), vector=lambda _: envs)
        steps = trainer.run().train_step
    assert prof.summary()["env_steps"] == steps


def test_a_function_of_the_scripts_that_is_named_step_is_no_env():
    source = "def step(w): return w - jax.grad(lambda w: (w @ w).sum())(w)"
    exec(compile(source, "gymnax_experiments/ppo_gymnax.py", "exec"), script := {"jax": jax})
    _, summary = profiled(lambda: [jax.jit(script["step"])(jnp.eye(2)) for _ in range(3)])
    assert (summary["env_steps"], "env_step" in shares(summary)) == (0, False)


def test_the_wait_for_an_async_pool_is_its_step(clock):
    _, summary = profiled(lambda: with_envpool.train(clock, is_async=True, step_ms=2))
    stats = summary["phase_stats"]["env_step"]
    assert (stats["total_time_ms"], stats["calls"]) == (pytest.approx(2 * 6 * 32), 6 * 32)


@pytest.mark.parametrize("kind", ["dm", "gymnasium"])
def test_a_pool_that_was_reset_earlier_and_is_stepped_in_part(kind):
    envs = envpool.make("MountainCar-v0", kind, num_envs=4, max_episode_steps=10)
    envs.reset()

    def evaluate():
        for _ in range(11):
            envs.step(np.zeros(4, int))

    def play():
        for _ in range(22):  # two episodes, each with a step that resets
            envs.step(np.zeros(2, int), np.array([1, 3]))
        evaluate()

    _, summary = profiled(play)
    assert (summary["env_steps"], summary["episodes"], summary["episode_return"]) == (44 + 44, 4, -10)


def test_ataris_returns_are_those_of_whole_games_and_not_clipped():
    settings = {"episodic_life": True, "reward_clip": True, "max_episode_steps": 400}
    envs, games, score = envpool.make_gymnasium("SpaceInvaders-v5", num_envs=1, **settings), [], 0.0
    with Profiler(verbose=0) as prof:
        envs.reset()
        while not games:
            *_, truncated, info = envs.step(np.ones(1, int))
            score += info["reward"][0]
            games += [score] * bool(truncated[0] or info["lives"][0] == 0)
    assert (prof.summary()["episodes"], prof.summary()["episode_return"]) == (1, games[0])
    assert games[0] >= 5


def test_the_scripts_own_count_prevails():
    envs = envpool.make_gymnasium("CartPole-v1", num_envs=4)
    with Profiler(verbose=0) as prof:
        prof.step(1)
        envs.reset()
        envs.step(np.zeros(4, int))
    assert prof.summary()["env_steps"] == 1


# gymnax

ENV, PARAMS = gymnax.make("CartPole-v1")
KEY = jax.random.key(0)


@functools.partial(jax.jit, static_argnums=0)
def play(size):
    keys = jax.random.split(KEY, size)
    _, states = jax.vmap(ENV.reset)(keys)
    return jax.vmap(ENV.step)(keys, states, jnp.zeros(size, int))


def test_a_loop_inside_jit_says_that_it_cannot_be_divided():
    result, summary = profiled(lambda: with_gymnax.train(Stopwatch(), way="scan"))
    check_counts(result, summary)
    assert summary["notes"] == ["whole runs the env and a network inside one jit, so its time cannot be divided"]
    assert (summary["phase_stats"]["compiled"]["calls"], "env_step" in shares(summary)) == (1, False)
    assert min(summary["cpu_util_pct"], summary["compute"]["wall_hours"]) > 0


def test_compiling_is_warm_up(clock, monkeypatch):
    from jax._src import compiler

    compile_ = compiler.backend_compile_and_load
    monkeypatch.setattr(compiler, "backend_compile_and_load", lambda *a, **k: clock.spend("", 9) or compile_(*a, **k))
    _, summary = profiled(lambda: jax.jit(lambda: play(5))())
    assert shares(summary) == {"warmup": 100}


def test_a_function_of_the_module_is_seen_in_each_shape_and_put_back():
    def loop():
        for size in (8, 2, 8, 2, 8):
            play(size)
        with phase("eval"):
            play(8)

    _, summary = profiled(loop)
    assert (summary["env_steps"], type(play).__name__) == (28, "PjitFunction")


def test_a_local_function_that_was_jitted_earlier_gets_a_note():
    early = jax.jit(lambda: 0)
    _, summary = profiled(early)
    assert [note.partition(";")[0] for note in summary["notes"]] == ["calls of early, train are not seen"]


def test_a_single_env_that_is_called_directly():
    def loop():
        _, state = ENV.reset(KEY, PARAMS)
        steps, done = 0, False
        while not done:
            _, state, _, done, *_ = ENV.step(KEY, state, 0, PARAMS)
            steps += 1
        return steps

    steps, summary = profiled(loop)
    assert (summary["env_steps"], summary["episodes"], summary["episode_return"]) == (steps, 1, steps)


def test_steps_that_cannot_be_counted_are_absent():
    def until_done():
        going = lambda carried: ~carried[1]  # noqa: E731
        return jax.lax.while_loop(going, lambda c: ENV.step(KEY, c[0], 0)[1:4:2], (ENV.reset(KEY)[1], False))

    _, summary = profiled(lambda: jax.jit(until_done)())
    assert (summary["steps_per_s"], summary["episode_return"]) == (None, None)
    assert "while_loop" in summary["notes"][0]


def test_a_function_jitted_under_the_profiler_behaves_as_any_other():
    traces = []
    with Profiler(verbose=0):

        class Agent:
            @functools.partial(jax.jit, static_argnums=0)
            def act(self, value):
                traces.append(value)
                return value @ value

        absolute = jax.jit(abs)
        assert [Agent.act.__name__, Agent().act(jnp.ones(2)), len(traces)] == ["act", 2, 1]
        assert absolute.lower(1.0).compile()(-3.0) == jax.grad(absolute)(1.0) + 2
        saved = cloudpickle.dumps(absolute)
        with pytest.raises(TypeError, match="abs"):
            absolute(1, 2)
    assert (absolute(-1), cloudpickle.loads(saved)(-1), b"rlprof" in saved) == (1, 1, False)


def test_a_function_is_not_traced_while_jit_is_disabled():
    with Profiler(verbose=0), jax.disable_jit():
        assert jax.jit(lambda value: int(value))(jnp.ones(())) == 1
