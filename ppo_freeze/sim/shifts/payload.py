"""Moving a payload away from its body's centre of mass."""

import jax
import jax.numpy as jnp
import numpy as np
from brax.math import quat_to_3x3
from jax.scipy.spatial.transform import Rotation
from mujoco import mjx

AXES = "payload_x", "payload_y", "payload_z"


def with_payloads_moved(
    model: mjx.Model, bodies: np.ndarray, loads: jax.Array, offsets: jax.Array
) -> mjx.Model:
    """Returns the model with a point mass of each of these bodies moved, in the body's frame.

    The masses are in the model already, at the bodies' centres. `offsets` is [body, axis].
    """
    fields = "body_mass", "body_ipos", "body_iquat", "body_inertia"
    mass, place, frame, moments = (jnp.asarray(getattr(model, name)) for name in fields)
    moved = jax.vmap(_moved)(mass[bodies], frame[bodies], moments[bodies], loads, offsets)
    return model.replace(
        body_ipos=place.at[bodies].add(moved[0]),
        body_iquat=frame.at[bodies].set(moved[1]),
        body_inertia=moments.at[bodies].set(moved[2]),
    )


def _moved(
    mass: jax.Array, frame: jax.Array, moments: jax.Array, load: jax.Array, offset: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns how far one body's centre moves, and its new principal axes and moments."""
    share = load / jnp.where(mass > 0, mass, 1)
    axes = quat_to_3x3(frame)
    apart = jnp.sum(offset**2) * jnp.eye(3) - jnp.outer(offset, offset)
    inertia = axes * moments @ axes.T + (mass - load) * share * apart
    moments, axes = jnp.linalg.eigh(inertia)
    axes = axes.at[:, 2].set(jnp.cross(axes[:, 0], axes[:, 1]))  # a rotation, and no mirror
    return share * offset, jnp.roll(Rotation.from_matrix(axes).as_quat(), 1), moments
