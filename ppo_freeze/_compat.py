"""Workarounds for other libraries' versions. Each says which version will end it.

`import ppo_freeze` reads this file, and must stay quick and leave MUJOCO_GL unread. So each
function imports what it needs.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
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


def quick_compiler_options() -> dict[str, Any]:
    """Returns XLA's options for a program that runs briefly, which then compiles much sooner.

    They choose JAX 0.10's older emitters. Ends when we need JAX 0.11.
    """
    import jax

    if jax.default_backend() != "cpu" or jax.__version_info__ >= (0, 11):
        return {}
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
    if "xla_backend_optimization_level" not in os.environ.get("XLA_FLAGS", ""):  # the user's wins
        options["xla_backend_optimization_level"] = 1
    return options


def register_dce_rule(primitive: Any, rule: Callable[[list[bool], Any], Any]) -> None:
    """Has JAX remove a primitive's dead code with `rule(used_outputs, equation)`.

    JAX 0.12 passes one more argument between those two. Ends when we need JAX 0.12.
    """
    from jax.interpreters import partial_eval

    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def scan_operands(body: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[int, int]:
    """Returns how many of a scan's operands are fixed, and how many after those are carried.

    JAX 0.10 has parameters for both, and 0.12 doesn't. Ends when we need JAX 0.12, and can read
    what it has in their place.
    """
    # What is scanned over or stacked has one axis more outside the body than inside.
    scanned = sum(a.aval.ndim > b.ndim for a, b in zip(inputs, body.in_avals, strict=True))
    carried = sum(a.aval.ndim == b.ndim for a, b in zip(outputs, body.out_avals, strict=True))
    return len(inputs) - scanned - carried, carried


def newer_state_fields() -> tuple[str, ...]:
    """Returns the fields that MuJoCo 4 has added to a state, if this MuJoCo has them.

    Ends when we need MuJoCo 4.
    """
    from mujoco.batch import DATA_FIELDS

    return ("plastic",) if "plastic" in DATA_FIELDS else ()


def model_field(model: Any, name: str) -> Any:
    """Returns an array of an `MjModel`, or an empty one if this MuJoCo is too old to have it.

    Ends when we need MuJoCo 4.
    """
    return getattr(model, name, ())


def keep_models_local() -> None:
    """Makes MJX put models and data on a device of this process, in a run on several hosts.

    By default it takes `jax.devices()[0]`, which only process 0 can read. Brax calls it with no
    device, both in making an env and in each step, so the default itself has to change. Ends with
    the first MJX that takes a local device.
    """
    import jax

    if jax.process_count() > 1:
        _resolve_devices_locally()


@functools.cache  # so that MJX's function is wrapped once
def _resolve_devices_locally() -> None:
    import jax
    from mujoco import mjx
    from mujoco.mjx._src import io

    resolve = io._resolve_impl_and_device

    def resolve_locally(impl: Any, device: Any = None) -> tuple[Any, Any]:
        impl, chosen = resolve(impl, device)
        if device is not None:
            return impl, device
        if impl == mjx.Impl.JAX:
            # No device means JAX's default, a local one, and leaves each process's trace the same.
            return impl, None
        return impl, jax.local_devices(backend=chosen.platform)[0]

    io._resolve_impl_and_device = resolve_locally
