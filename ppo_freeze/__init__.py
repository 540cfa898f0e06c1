"""Massively parallel PPO on JAX and Brax, for fine-tuning pretrained policies.

These names, and the command line, are the public interface. They load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ppo_freeze import _compat
from ppo_freeze.imports import quietly

if TYPE_CHECKING:
    from ppo_freeze.api.check import check_policy as check_policy
    from ppo_freeze.api.demonstrations import clone_policy as clone_policy
    from ppo_freeze.api.demonstrations import collect_demos as collect_demos
    from ppo_freeze.api.evaluate import evaluate_policy as evaluate_policy
    from ppo_freeze.api.export import export_policy as export_policy
    from ppo_freeze.api.finetune import finetune as finetune
    from ppo_freeze.api.identify import identify_robot as identify_robot
    from ppo_freeze.api.inspect import inspect_policy as inspect_policy
    from ppo_freeze.api.report import report_runs as report_runs
    from ppo_freeze.api.run import Run as Run
    from ppo_freeze.api.train import count_gradient_steps as count_gradient_steps
    from ppo_freeze.api.train import train as train
    from ppo_freeze.errors import UsageError as UsageError
    from ppo_freeze.networks.policy import RecurrentNetwork as RecurrentNetwork
    from ppo_freeze.networks.recurrent import make_recurrent_networks as make_recurrent_networks
    from ppo_freeze.optim.step import GradientStep as GradientStep
    from ppo_freeze.params.tree import PPONetworkParams as PPONetworkParams
    from ppo_freeze.policies import load_policy as load_policy
    from ppo_freeze.policies import make_residual_networks as make_residual_networks
    from ppo_freeze.ppo.terms import LossTerm as LossTerm
    from ppo_freeze.ppo.terms import Minibatch as Minibatch
    from ppo_freeze.sim.source import load_env as load_env

_HOMES = {
    "GradientStep": "optim.step",
    "LossTerm": "ppo.terms",
    "Minibatch": "ppo.terms",
    "PPONetworkParams": "params.tree",
    "RecurrentNetwork": "networks.policy",
    "Run": "api.run",
    "UsageError": "errors",
    "check_policy": "api.check",
    "clone_policy": "api.demonstrations",
    "collect_demos": "api.demonstrations",
    "count_gradient_steps": "api.train",
    "evaluate_policy": "api.evaluate",
    "export_policy": "api.export",
    "finetune": "api.finetune",
    "identify_robot": "api.identify",
    "inspect_policy": "api.inspect",
    "load_env": "sim.source",
    "load_policy": "policies",
    "make_recurrent_networks": "networks.recurrent",
    "make_residual_networks": "policies",
    "report_runs": "api.report",
    "train": "api.train",
}
__all__ = list(_HOMES)
__version__ = "0.2.0"

_compat.let_brax_load_on_mujoco_4()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with quietly():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
