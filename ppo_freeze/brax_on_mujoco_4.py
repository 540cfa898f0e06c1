"""Letting Brax's own backends load their models under MuJoCo 4, which has no `geom_solmix`.

A program may make a Brax env right after `import ppo_freeze`, and that import must stay quick and
leave MUJOCO_GL unread. So MuJoCo is adapted when Brax's loader is imported, by whoever does it.
"""

import sys

_LOADER = "brax.io.mjcf"


def adapt_when_needed() -> None:
    if _LOADER in sys.modules:
        _adapt()
    else:
        sys.meta_path.insert(0, _Watcher())


class _Watcher:
    """A finder of modules that leaves each of them to the next finder."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == _LOADER:
            _adapt()


def _adapt() -> None:
    """Brax only checks that all geoms have the same weight, and in MuJoCo 4 they always do."""
    import mujoco
    import numpy as np

    if not hasattr(mujoco.MjModel, "geom_solmix"):
        mujoco.MjModel.geom_solmix = property(lambda model: np.ones(model.ngeom))
