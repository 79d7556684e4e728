"""Phases as they are read from a loop's source. A comment says what its line is."""

import ast
import re

import pytest

from rlprof_tracking.measure.sampler.layout import generating_lines, lay_out

WITH_AN_ENV = """
while True:
    action = policy(obs)  # inference
    obs, reward, done, _, _ = env.step(action)
    row = pack(obs, reward)
    table = insert(table, row).block_until_ready()  # buffer_add
    state.replay = jitted(state.replay, row)  # buffer_add
    params = update(params, table, state.replay)  # update
    critic = update_critic(critic, table).block_until_ready()  # update
    actor = jax.block_until_ready(train_step(actor, table))  # update
"""
CLIPS = """
while True:
    obs, reward, done, _, _ = env.step(action)
    loss = net(obs).sum()  # update
    loss.backward()  # update
    for weights in layers:  # update
        weights.grad = np.clip(weights.grad, -1, 1)  # update
    optimizer.step()  # update
"""
CLIPS_WITHOUT_AN_ENV = """
for batch in batches:
    loss.backward()
    norms = sorted(gradients)  # update
    scaler.step(optimizer)  # update
"""
GENERATES = """
@torch.no_grad()
def write(tokens):
    for _ in range(9):
        tokens = torch.cat([tokens, net(tokens).argmax(-1)])  # generation

for _ in range(99):
    with torch.inference_mode():
        for _ in range(9):
            state = simulate(state, policy(state).sample())  # inference
    with torch.no_grad():
        target = net(state).argmax()  # None
    loss.backward()  # None
"""


def marked(source):
    found = {number: re.search("# (.*)", line) for number, line in enumerate(source.splitlines(), 1)}
    return {number: mark[1] for number, mark in found.items() if mark}


@pytest.mark.parametrize("source", [WITH_AN_ENV, CLIPS, CLIPS_WITHOUT_AN_ENV])
def test_the_phases_of_a_loop(source):
    phases = lay_out(ast.parse(source), set(), set())
    assert {line: phases.get(line) for line in marked(source)} == marked(source)


def test_choosing_in_a_loop_without_gradients_is_no_update():
    phases = generating_lines(ast.parse(GENERATES))
    assert {line: str(phases.get(line)) for line in marked(GENERATES)} == marked(GENERATES)
