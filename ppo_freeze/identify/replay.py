"""Sending a log's targets to the rig in C MuJoCo, for many sets of values at once."""

import math
from collections.abc import Sequence

import numpy as np
from mujoco.batch import Batch
from scipy.interpolate import make_interp_spline

from ppo_freeze.identify.log import Log
from ppo_freeze.identify.pieces import Piece
from ppo_freeze.identify.rig import Rig
from ppo_freeze.sim.c_mujoco.simulator import thread_count

# What is fitted for each joint: the kind of shift that sets it, and its field in the model.
FIELDS = {
    "damping": "dof_damping",
    "armature": "dof_armature",
    "joint_friction": "dof_frictionloss",
}
MOST_LATENCY = 0.2
_QUIET = 2  # MuJoCo prints a warning only while its count is lower
_WILDEST = 10.0  # the largest error that counts, as when a replay blows up


class Replay:
    """A set of values is a vector: each of `FIELDS` for all `fitted` joints, then the latency.

    Attributes:
        own: the model's values.
    """

    def __init__(self, rig: Rig, log: Log, fitted: list[str]) -> None:
        self.rig, self.log, self.fitted = rig, log, fitted
        model = rig.model
        self.columns = np.array([log.joints.index(name) for name in fitted])
        self.dofs = np.array([model.joint(name).dofadr[0] for name in fitted])
        self.own = np.append([getattr(model, x)[self.dofs] for x in FIELDS.values()], 0.0)
        self._qpos = np.array([model.joint(name).qposadr[0] for name in log.joints])
        self._qvel = np.array([model.joint(name).dofadr[0] for name in log.joints])
        self._actuators = [rig.servos[name] for name in log.joints]
        self._home = np.zeros(model.nu)
        for name, index in rig.servos.items():
            self._home[index] = rig.pose[model.joint(name).qposadr[0]]
        areas = np.cumsum(log.targets[:-1] * np.diff(log.times)[:, None], axis=0)
        self._integral = make_interp_spline(log.times, np.pad(areas, ((1, 0), (0, 0))), k=1)

    def errors(
        self, sets: np.ndarray, pieces: Sequence[Piece], gains: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the replayed positions less the log's, as [set, row, fitted joint].

        `gains` multiplies kp and kd, and is [set, fitted joint].
        """
        sets = np.atleast_2d(sets)
        batch = Batch(self.rig.model, len(sets), min(thread_count(), len(sets)))
        by_field = np.split(sets[:, :-1], len(FIELDS), axis=1)
        for field, values in zip(FIELDS.values(), by_field, strict=True):
            batch.expand(field)[:, self.dofs] = values
        if gains is not None:
            servos = [self.rig.servos[name] for name in self.fitted]
            batch.expand("actuator_gainprm")[:, servos, 0] *= gains
            batch.expand("actuator_biasprm")[:, servos] *= gains[..., None]
        batch.set_const()
        errors = np.concatenate([self._errors(batch, sets[:, -1], x) for x in pieces], axis=1)
        return np.clip(np.nan_to_num(errors, nan=_WILDEST), -_WILDEST, _WILDEST)

    def _errors(self, batch: Batch, latencies: np.ndarray, piece: Piece) -> np.ndarray:
        timestep = self.rig.model.opt.timestep
        times = self.log.times[piece.rows]
        steps = math.ceil((times[-1] - piece.start) / timestep) + 1
        clock = piece.start + timestep * np.arange(steps + 1)
        controls = np.tile(self._home, (len(latencies), steps, 1))
        for latency in np.unique(latencies):
            # A step gets the mean of its time's targets, so the error is continuous in the latency.
            targets = np.diff(self._integral(clock - latency), axis=0) / timestep
            controls[np.ix_(latencies == latency, range(steps), self._actuators)] = targets
        batch.reset()
        batch.qpos[:] = self.rig.pose
        batch.qpos[:, self._qpos] = piece.positions
        batch.qvel[:, self._qvel] = piece.velocities
        batch.warning[..., 1] = _QUIET
        replayed = batch.rollout(steps, controls)["qpos"][..., self._qpos[self.columns]]
        at_rows = make_interp_spline(clock[1:], replayed, k=1, axis=1, check_finite=False)(times)
        return at_rows - self.log.positions[piece.rows][:, self.columns]
