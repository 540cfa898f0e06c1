"""One episode as the poses of the env's MuJoCo model, from which it can be drawn."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import mujoco
import numpy as np
from brax.envs.base import Env
from brax.training.acme.running_statistics import RunningStatisticsState
from brax.training.agents.ppo.networks import PPONetworks

from ppo_freeze.errors import UsageError
from ppo_freeze.networks.policy import Policy
from ppo_freeze.params.tree import Tree
from ppo_freeze.sim.batched import Vectorized
from ppo_freeze.sim.dynamics import pose_of
from ppo_freeze.sim.episodes import EnvState, Outcome
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.wrappers import core_of, mujoco_model_of

Pose = dict[str, np.ndarray]  # fields of MuJoCo's data


class Clip(NamedTuple):
    poses: list[Pose]  # the start, and one after each action
    returns: list[float]  # so far, at each pose
    interval: float  # the simulated seconds between poses
    ended: bool  # whether the episode did, before the time was up


def placed(model: mujoco.MjModel, clip: Clip) -> Iterator[mujoco.MjData]:
    """Yields MuJoCo's data at each pose. It is one object, which each step overwrites."""
    data = mujoco.MjData(model)
    for pose in clip.poses:
        for name, value in pose.items():
            setattr(data, name, value)
        mujoco.mj_kinematics(model, data)
        yield data


class PoseRecorder:
    """Records a policy's episodes, from the same start each time."""

    def __init__(
        self, simulation: Simulation, env: Env, networks: PPONetworks, seed: int, stochastic: bool
    ) -> None:
        self.model = _mujoco_model(env)
        key = jax.random.PRNGKey(seed)
        models_key, self._start_key, self._action_key = jax.random.split(key, 3)
        self._episodes = simulation.run(env, 1, models_key).episodes
        qpos = pose_of(self._episodes.shapes.state).get("qpos")
        if getattr(qpos, "shape", None) != (1, self.model.nq):
            raise UsageError(
                f"`video`: the state of {type(core_of(env)).__name__} has no pose to draw: "
                f"expected {self.model.nq} numbers in the `q` or `qpos` of pipeline_state or data"
            )
        self._policy = Policy.of(networks)
        self._stochastic = stochastic
        self._dt = getattr(env, "dt", None)
        self._start = jax.jit(self._episodes.start)
        self._step = jax.jit(self._act)

    def __call__(self, normalizer: RunningStatisticsState, policy: Tree, seconds: float) -> Clip:
        """Returns the first `seconds` of an episode, or all of a shorter one."""
        weights = jax.device_put((normalizer, policy))
        envs = self._start(self._episodes.env.models, self._start_key)
        state = self._policy.initial_state((1,))
        poses = [_on_host(envs)]
        returns = [0.0]
        interval = 0.0  # known after the first step
        ended = False
        while not ended and (len(poses) - 0.5) * interval <= seconds:
            envs, outcome, state = self._step(*weights, envs, state, len(poses))
            pose = _on_host(envs)
            ended = bool(outcome.ended[0])
            interval = interval or self._interval(poses[0], pose)
            # A user's wrapper has restarted an episode that ended, and NaNs can't be drawn.
            restarted = ended and not isinstance(self._episodes.env, Vectorized)
            if restarted or not np.isfinite(pose["qpos"]).all():
                pose = poses[-1]
            poses.append(pose)
            returns.append(float(outcome.totals["sum_reward"][0]))
        return Clip(poses, returns, interval, ended)

    def _act(
        self,
        normalizer: RunningStatisticsState,
        policy: Tree,
        envs: EnvState,
        state: Tree,
        step: jax.Array,
    ) -> tuple[EnvState, Outcome, Tree]:
        key = jax.random.fold_in(self._action_key, step) if self._stochastic else None
        action, state = self._policy.act(normalizer, policy, envs.state.obs, state, key)
        return *self._episodes.step(envs, action), state

    def _interval(self, before: Pose, after: Pose) -> float:
        """Returns the seconds of a step: by the env's `dt`, or MuJoCo's clock, or the model."""
        if self._dt:
            return float(self._dt) * self._episodes.action_repeat
        elapsed = float(after.get("time", 0) - before.get("time", 0))
        if elapsed > 0:
            return elapsed
        return float(self.model.opt.timestep) * self._episodes.action_repeat


def _mujoco_model(env: Env) -> mujoco.MjModel:
    if (model := mujoco_model_of(env)) is not None:
        return model
    raise UsageError(
        f"`video`: {type(core_of(env)).__name__} has no MuJoCo model to draw: expected one in "
        "`.mj_model`, or a Brax env whose `.sys` was loaded from MJCF"
    )


def _on_host(envs: EnvState) -> Pose:
    return {name: np.asarray(x)[0] for name, x in pose_of(envs.state).items()}
