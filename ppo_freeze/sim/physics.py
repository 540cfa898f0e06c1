"""Choosing the engine that takes an env's steps."""

from typing import NamedTuple

import jax

from ppo_freeze.console import as_written
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.c_mujoco.engine import CMujoco
from ppo_freeze.sim.dynamics import Dynamics
from ppo_freeze.sim.engine import Engine, Envs, UnsupportedError
from ppo_freeze.sim.fused.engine import UNTRIED_ON_GPU, Fused
from ppo_freeze.sim.wrappers import core_of, is_on_mjx, is_on_warp
from ppo_freeze.sim.xla import Warp, Xla, warp_hint

_ENGINES: dict[str, Engine] = {"fused": Fused(CMujoco()), "mujoco": CMujoco(), "xla": Xla()}


class Physics(NamedTuple):
    dynamics: Dynamics
    engine: str  # fused, mujoco, xla or warp
    note: str  # the same in words, and why if it isn't the fastest


def choose_physics(envs: Envs, asked: str, was: str | None) -> Physics:
    """Returns the physics that was `asked` for, or refuses it.

    Under auto, a resumed run stays on the engine that it `was` on, and a new one gets the fastest.
    """
    if asked in ("auto", "xla") and is_on_warp(envs.env):
        return _on(Warp(), envs, "as the env was made")
    if why := getattr(core_of(envs.env), "needs_c_mujoco", ""):
        if asked not in ("auto", "mujoco"):
            raise UsageError(f"`physics` is {asked}, but {why}")
        asked = "mujoco"
    if asked == "auto":
        return _as_before(envs, was) if was else _fastest(envs)
    try:
        return _on(_ENGINES[asked], envs, f"since {why}" if why else "as asked")
    except UnsupportedError as error:
        raise UsageError(f"`physics` is {asked}, but {error}") from None


def _as_before(envs: Envs, was: str) -> Physics:
    """Returns the physics of the run that is resumed, or else XLA's."""
    if was == Fused.name and jax.default_backend() != "cpu":
        return _on(Xla(), envs, f"so slower: {UNTRIED_ON_GPU}")
    engine = _ENGINES.get(was, Xla())  # the env of a run on Warp may now be made without it
    try:
        return _on(engine, envs, "as in the run that is resumed")
    except UnsupportedError as error:
        return _on(Xla(), envs, f"so slower: {error}")


def _fastest(envs: Envs) -> Physics:
    """Returns the first engine's physics that can step the envs, from the fastest to XLA.

    Nothing is timed, so that a command always gives the same run.
    """
    engines: list[Engine] = [Fused(CMujoco(), only_if_worthwhile=True)]
    if jax.default_backend() == "cpu" and is_on_mjx(envs.env):
        engines.append(CMujoco())
    why = ""
    for engine in engines:
        try:
            return _on(engine, envs, f"not fused: {why}")
        except UnsupportedError as error:
            if why:
                why += f". Nor can {engine.title} step it: "
            why += str(error)
            if error.xla_suffices:
                break
    return _on(Xla(), envs, f"so slower: {why}{warp_hint(envs.env)}")


def _on(engine: Engine, envs: Envs, reason: str) -> Physics:
    return Physics(engine.dynamics(envs), engine.name, as_written(engine.note(reason)))
