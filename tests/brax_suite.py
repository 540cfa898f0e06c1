"""Brax's own PPO tests, from its installed wheel and unedited, with our `train` in its place.

`pytest tests/brax_suite.py` runs them all. The ordinary test run takes a quick part.
"""

import os

os.environ.pop("XLA_FLAGS", None)  # before JAX starts: unoptimized, the pixel tests take too long

import pytest
from brax.training.agents.ppo import train as brax_ppo
from brax.training.agents.ppo.train_test import PPOTest as TestBraxOwn  # noqa: F401

import ppo_freeze


@pytest.fixture(autouse=True)
def our_train(monkeypatch):
    monkeypatch.setattr(brax_ppo, "train", ppo_freeze.train)
