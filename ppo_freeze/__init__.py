"""Massively parallel PPO on JAX and Brax, for fine-tuning pretrained policies.

These names, and the command line, are the public interface. They load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ppo_freeze import brax_on_mujoco_4
from ppo_freeze.imports import quietly

if TYPE_CHECKING:
    from ppo_freeze.api import count_gradient_steps, train
    from ppo_freeze.networks.policy import RecurrentNetwork
    from ppo_freeze.networks.recurrent import make_recurrent_networks
    from ppo_freeze.optim.step import GradientStep
    from ppo_freeze.params.tree import PPONetworkParams
    from ppo_freeze.policies import load_policy, make_residual_networks
    from ppo_freeze.ppo.terms import LossTerm, Minibatch
    from ppo_freeze.sim.load import load_env

__all__ = [
    "GradientStep",
    "LossTerm",
    "Minibatch",
    "PPONetworkParams",
    "RecurrentNetwork",
    "count_gradient_steps",
    "load_env",
    "load_policy",
    "make_recurrent_networks",
    "make_residual_networks",
    "train",
]
_HOMES = {
    "GradientStep": "optim.step",
    "LossTerm": "ppo.terms",
    "Minibatch": "ppo.terms",
    "PPONetworkParams": "params.tree",
    "RecurrentNetwork": "networks.policy",
    "count_gradient_steps": "api",
    "load_env": "sim.load",
    "load_policy": "policies",
    "make_recurrent_networks": "networks.recurrent",
    "make_residual_networks": "policies",
    "train": "api",
}

brax_on_mujoco_4.adapt_when_needed()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with quietly():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
