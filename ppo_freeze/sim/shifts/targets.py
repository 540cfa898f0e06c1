"""Finding the parts of a model that a shift names."""

import dataclasses
from collections.abc import Callable
from fnmatch import fnmatchcase

import mujoco
import numpy as np

from ppo_freeze.errors import UsageError, unknown

ON_A_JOINT = (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT))


@dataclasses.dataclass(frozen=True, eq=False)
class Targets:
    """What a shift acts on. A kind that takes no targets has one, which is the whole env."""

    mj_model: mujoco.MjModel | None  # the model as MuJoCo compiled it
    backend: str
    names: list[str]  # of all the parts of this type
    chosen: np.ndarray  # for each name, whether the shift applies to it

    @property
    def compiled(self) -> mujoco.MjModel:
        """The compiled model, which every kind that takes targets has."""
        assert self.mj_model is not None
        return self.mj_model

    def listed(self, which: np.ndarray) -> str:
        """Returns the names that `which` marks, as a shift would spell them."""
        return "+".join(name for name, marked in zip(self.names, which, strict=True) if marked)


def _actuator_names(model: mujoco.MjModel) -> list[str]:
    """Returns the actuators' names. One that has none goes by its joint's."""
    names = []
    for index in range(model.nu):
        name = model.actuator(index).name
        if not name and model.actuator_trntype[index] in ON_A_JOINT:
            name = model.joint(model.actuator_trnid[index, 0]).name
        names.append(name or str(index))
    return names


def _body_names(model: mujoco.MjModel) -> list[str]:
    """Returns the names of all bodies but the world."""
    return [model.body(index).name or str(index - 1) for index in range(1, model.nbody)]


NAMES: dict[str, Callable[[mujoco.MjModel], list[str]]] = {
    "actuator": _actuator_names,
    "body": _body_names,
}


def matching(part: str, names: list[str], patterns: str) -> np.ndarray:
    """Returns for each name whether one of `A+B` matches it, by glob or by index."""
    chosen = np.zeros(len(names), bool)
    for pattern in (patterns or "*").split("+"):
        pattern = pattern.strip()
        matches = [
            pattern in (name, str(index)) or fnmatchcase(name, pattern)
            for index, name in enumerate(names)
        ]
        if not any(matches):
            raise UsageError(unknown(part, pattern, names))
        chosen |= matches
    return chosen
