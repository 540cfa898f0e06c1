"""One episode as the poses of the env's MuJoCo model, from which it can be drawn."""

from typing import Any, NamedTuple

import jax
import mujoco
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.networks.policy import Policy
from ppo_freeze.sim.batched import Vectorized
from ppo_freeze.sim.dynamics import pose_of
from ppo_freeze.sim.episodes import EnvState
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.wrappers import core_of, mujoco_model_of

Pose = dict[str, Any]  # fields of MuJoCo's data


class Clip(NamedTuple):
    poses: list[Pose]  # the start, and one after each action
    returns: list[float]  # so far, at each pose
    interval: float  # the simulated seconds between poses
    ended: bool  # whether the episode did, before the time was up


class PoseRecorder:
    """Called with a normalizer and a policy's variables, it plays from the same start each time."""

    def __init__(
        self, simulation: Simulation, env: Any, networks: Any, seed: int, stochastic: bool
    ) -> None:
        self.model = _mujoco_model(env)
        models_key, self._start_key, self._action_key = jax.random.split(
            jax.random.PRNGKey(seed), 3
        )
        self._episodes = simulation.run(env, 1, models_key).episodes
        qpos = pose_of(self._episodes.shapes.state).get("qpos")
        if getattr(qpos, "shape", None) != (1, self.model.nq):
            raise UsageError(
                f"`video`: the state of {type(core_of(env)).__name__} has no pose to draw: "
                f"expected {self.model.nq} numbers in the `q` or `qpos` of pipeline_state or data"
            )
        self._policy, self._stochastic = Policy.of(networks), stochastic
        self._dt = getattr(env, "dt", None)
        self._start, self._step = jax.jit(self._episodes.start), jax.jit(self._act)

    def __call__(self, normalizer: Any, policy: Any, seconds: float) -> Clip:
        """Returns the first `seconds` of an episode, or all of a shorter one."""
        weights = jax.device_put((normalizer, policy))
        envs = self._start(self._episodes.env.models, self._start_key)
        state = self._policy.initial_state((1,))
        poses, returns, interval, ended = [_on_host(envs)], [0.0], 0.0, False
        while not ended and (len(poses) - 0.5) * interval <= seconds:
            envs, outcome, state = self._step(*weights, envs, state, len(poses))
            pose, ended = _on_host(envs), bool(outcome.ended[0])
            interval = interval or self._interval(poses[0], pose)
            # A user's wrapper has restarted an episode that ended, and NaNs can't be drawn.
            restarted = ended and not isinstance(self._episodes.env, Vectorized)
            poses.append(poses[-1] if restarted or not np.isfinite(pose["qpos"]).all() else pose)
            returns.append(float(outcome.totals["sum_reward"][0]))
        return Clip(poses, returns, interval, ended)

    def _act(self, normalizer: Any, policy: Any, envs: EnvState, state: Any, step: Any) -> Any:
        key = jax.random.fold_in(self._action_key, step) if self._stochastic else None
        action, state = self._policy.act(normalizer, policy, envs.state.obs, state, key)
        return *self._episodes.step(envs, action), state

    def _interval(self, before: Pose, after: Pose) -> float:
        """Returns the seconds of a step: by the env's `dt`, or MuJoCo's clock, or the model."""
        elapsed = 0.0 if self._dt else float(after.get("time", 0) - before.get("time", 0))
        step = float(self._dt or self.model.opt.timestep)
        return elapsed if elapsed > 0 else step * self._episodes.action_repeat


def _mujoco_model(env: Any) -> mujoco.MjModel:
    if (model := mujoco_model_of(env)) is not None:
        return model
    raise UsageError(
        f"`video`: {type(core_of(env)).__name__} has no MuJoCo model to draw: expected one in "
        "`.mj_model`, or a Brax env whose `.sys` was loaded from MJCF"
    )


def _on_host(envs: EnvState) -> Pose:
    return {name: np.asarray(x)[0] for name, x in pose_of(envs.state).items()}
