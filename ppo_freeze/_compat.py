"""Workarounds for other libraries' versions. Each says which version will end it.

`import ppo_freeze` reads this file, and must stay quick and leave MUJOCO_GL unread. So each
function imports what it needs.
"""

import sys
from typing import Any

_BRAX_LOADER = "brax.io.mjcf"


def let_brax_load_on_mujoco_4() -> None:
    """Supplies `geom_solmix`, which Brax's loader reads and MuJoCo 4 lacks.

    A program may make a Brax env right after `import ppo_freeze`, so MuJoCo is adapted when that
    loader is imported, by whoever does it. Ends with the first Brax after 0.14 that runs on 4.
    """
    if _BRAX_LOADER in sys.modules:
        _add_solmix()
    else:
        sys.meta_path.insert(0, _LoaderWatcher())


class _LoaderWatcher:
    """A finder of modules that leaves each of them to the next finder."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == _BRAX_LOADER:
            _add_solmix()


def _add_solmix() -> None:
    """Brax only checks that all geoms have the same weight, and in MuJoCo 4 they always do."""
    import mujoco
    import numpy as np

    if not hasattr(mujoco.MjModel, "geom_solmix"):
        mujoco.MjModel.geom_solmix = property(lambda model: np.ones(model.ngeom))


def accept_old_keywords() -> None:
    """Lets Playground's envs call `jnp.clip` with `a_min` and `a_max`, which JAX has removed.

    Only Playground's own modules are changed. Without this, LeapCubeReorient can't take a step.
    Ends with any Playground for JAX after 0.2.0.
    """
    import jax.numpy as jnp

    for name, module in list(sys.modules.items()):
        if name.startswith("mujoco_playground.") and vars(module).get("jp") is jnp:
            vars(module)["jp"] = _OlderNumpy(jnp)


class _OlderNumpy:
    def __init__(self, jnp: Any) -> None:
        self._jnp = jnp

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jnp, name)

    def clip(self, *args: Any, **bounds: Any) -> Any:
        return self._jnp.clip(*args, **{name.removeprefix("a_"): x for name, x in bounds.items()})


def allow_empty_arrays_on_several_devices() -> None:
    """Turns off the partitioner of JAX 0.11, which crashes on the empty arrays in MJX's models.

    Ends when we need JAX 0.12.
    """
    import jax

    if jax.__version_info__[:2] == (0, 11):
        jax.config.update("jax_use_shardy_partitioner", False)


def learners_compiler_options() -> dict[str, Any]:
    """Returns XLA's options that let a CPU learn up to a tenth faster.

    Ends when we need JAX 0.12.
    """
    import jax

    if jax.default_backend() != "cpu" or jax.__version_info__ >= (0, 12):
        return {}
    return {
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
        "xla_cpu_prefer_vector_width": 512,
    }
