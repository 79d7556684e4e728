"""APPO on a CartPole with one slow line. Each env counts its steps in a file of its own."""

import os
import sys
import uuid

import gymnasium as gym
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import run_rl


class Slow(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.tally = os.open(f"steps-{uuid.uuid4()}", os.O_WRONLY | os.O_CREAT)

    def step(self, action):
        sum(number * number for number in range(60_000))  # the slow line
        result = self.env.step(action)
        os.write(self.tally, b".")
        return result


def make_env(name, cfg=None, env_config=None, render_mode=None):
    return Slow(gym.make("CartPole-v1"))


if __name__ == "__main__":
    register_env("slow", make_env)
    parser, _ = parse_sf_args()
    sys.exit(run_rl(parse_full_cfg(parser)))
