"""A part of brax_suite.py."""

import unittest

import pytest
from brax.training.agents.ppo import train as brax_ppo
from brax.training.agents.ppo import train_test

import ppo_freeze


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["testTrain0", "testTrainAsymmetricActorCritic", "testNetworkEncoding0"]
)
def test_braxs_own_test_passes_on_our_trainer(name, monkeypatch):
    monkeypatch.setattr(brax_ppo, "train", ppo_freeze.train)
    result = unittest.TestResult()
    train_test.PPOTest(name).run(result)
    assert (result.testsRun, result.errors, result.failures) == (1, [], [])
