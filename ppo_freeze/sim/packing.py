"""An `EnvState` as plain arrays, which `shard_map` can split and a checkpoint can hold.

Each array has a leading axis of devices, since not every leaf of a user's state has one of envs.
Random keys become their integers. Empty arrays, which Orbax refuses, are left out.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.params.tree import is_key, path_name
from ppo_freeze.sim.episodes import EnvState, Episodes

Packed = dict[str, Any]
STATES = ("state/", "spare/")  # how the names of the envs' own fields begin
ADDED = ("head_start", "totals/metrics/", "carries")  # where a checkpoint lacks these, zeros do


def pack(envs: EnvState) -> Packed:
    """Returns one device's envs as named arrays, with a leading axis of one."""
    return {
        path_name(path): (jax.random.key_data(x) if is_key(x) else x)[None]
        for path, x in jax.tree.leaves_with_path(envs)
        if x.size
    }


def unpack(packed: Packed, episodes: Episodes) -> EnvState:
    def leaf(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        if not like.size:
            return jnp.zeros(like.shape, like.dtype)
        x = packed[path_name(path)][0]
        return jax.random.wrap_key_data(x, impl=like.dtype._impl) if is_key(like) else x

    return jax.tree.map_with_path(leaf, episodes.shapes)


def unstarted(episodes: Episodes, num_devices: int) -> Packed:
    """Returns the envs of all devices before their first episodes."""
    shapes = jax.eval_shape(pack, episodes.shapes)
    packed = {name: np.zeros((num_devices, *x.shape[1:]), x.dtype) for name, x in shapes.items()}
    for index, field in enumerate(episodes.env.models):
        if field.size:
            packed[f"models/{index}"] = field.reshape(num_devices, -1, *field.shape[1:])
    return packed


def dropped_names(episodes: Episodes) -> set[str]:
    """Returns the names that `pack` would give to the envs' fields that are not kept."""
    return {part + path for part in STATES for path in episodes.dynamics.dropped}
