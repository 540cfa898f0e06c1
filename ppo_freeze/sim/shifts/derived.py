"""The constants that MuJoCo's compiler derives from a model's masses, as a function of JAX.

They set how soft contacts and limits are, and subtree sensors divide by them. `mj_setConst` can't
be called on a device, so this takes the Jacobians at `qpos0` from MuJoCo, once, and does the part
that depends on the masses itself.
"""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from brax.base import System
from brax.math import quat_to_3x3
from mujoco import mjx

# The fields that the constants follow. The joints' and bodies' places are those that were compiled.
INERTIAL = ("body_mass", "body_inertia", "body_ipos", "body_iquat", "dof_armature")
Fields = dict[str, jax.Array]

_ONLY_SLIDES = 2  # MuJoCo's `body_simple` for a body whose inverse weight is just 1 / mass


def inertial_fields(model: mjx.Model) -> Fields:
    return {name: getattr(model, name) for name in INERTIAL}


def reads_derived(backend: str) -> bool:
    return backend not in ("positional", "spring")


def with_derived(model: mjx.Model, derived: Fields) -> mjx.Model:
    """Returns the model with these constants, under Brax's names for them too."""
    model = model.replace(**derived)
    if not isinstance(model, System):
        return model
    of_links = model.body_invweight0[1:, 0]
    return model.tree_replace({"link.invweight": of_links, "dof.invweight": model.dof_invweight0})


class Deriver:
    """Called with a model's `inertial_fields`, it returns the constants that follow from them."""

    def __init__(self, model: mujoco.MjModel) -> None:
        data = mujoco.MjData(model)
        data.warning.number[:] = 1  # only a first warning is printed
        mujoco.mj_fwdPosition(model, data)
        self._model = model
        self._frames = data.xmat.reshape(-1, 3, 3).copy()
        self._linear, self._angular = np.zeros((2, model.nbody, 3, model.nv))
        self._subtrees = np.eye(model.nbody)  # [root, body]
        for body in range(1, model.nbody):
            mujoco.mj_jacBody(model, data, self._linear[body], self._angular[body], body)
            self._subtrees[:, body] += self._subtrees[:, model.body_parentid[body]]

        self._tendons = np.zeros((model.ntendon, model.nv))
        rows = model.ten_J_rownnz, model.ten_J_rowadr, model.ten_J_colind
        mujoco.mju_sparse2dense(self._tendons, data.ten_J, *rows)
        self._moments = np.zeros((len(model.actuator_acc0), model.nv))
        rows = data.moment_rownnz, data.moment_rowadr, data.moment_colind
        mujoco.mju_sparse2dense(self._moments, data.actuator_moment, *rows)

        # MuJoCo averages over the three axes of a ball joint, and of each half of a free one.
        thirds = (np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]) // 3
        groups = 2 * model.dof_jntid + thirds
        together = groups[:, None] == groups
        self._dof_means = together / together.sum(axis=1, keepdims=True)
        self._derive = jax.jit(self._constants)

    def __call__(self, fields: Fields) -> Fields:
        with jax.default_matmul_precision("highest"):
            return self._derive(fields)

    def _constants(self, fields: Fields) -> Fields:
        masses = fields["body_mass"]
        arms = jnp.einsum("bij,bj->bi", self._frames, fields["body_ipos"])
        linear = self._linear + jnp.cross(self._angular, arms[..., None], axis=1)
        principal = self._frames @ jax.vmap(quat_to_3x3)(fields["body_iquat"])
        angular = jnp.einsum("bji,bjv->biv", principal, self._angular)
        inertia = (
            jnp.einsum("b,biv,biw->vw", masses, linear, linear)
            + jnp.einsum("bi,biv,biw->vw", fields["body_inertia"], angular, angular)
            + jnp.diag(fields["dof_armature"])
        )
        inverse = _inverse(inertia + self._tendons.T * self._model.tendon_armature @ self._tendons)

        def inverse_weights(jacobian: jax.Array | np.ndarray) -> jax.Array:
            return jnp.sum((jacobian @ inverse) * jacobian, axis=-1)

        slides = self._model.body_simple == _ONLY_SLIDES
        by_mass = 1 / jnp.where(slides, masses, 1)
        dof_bodies = self._model.dof_bodyid
        translation = jnp.where(slides, by_mass, inverse_weights(linear).mean(axis=1))
        rotation = inverse_weights(angular).mean(axis=1)
        of_dofs = self._dof_means @ jnp.diagonal(inverse)
        return {
            "body_subtreemass": self._subtrees @ masses,
            "body_invweight0": jnp.stack([translation, rotation], axis=1),
            "dof_invweight0": jnp.where(slides[dof_bodies], by_mass[dof_bodies], of_dofs),
            "dof_M0": jnp.diagonal(inertia),
            "tendon_invweight0": inverse_weights(self._tendons),
            "actuator_acc0": jnp.linalg.norm(self._moments @ inverse, axis=1),
        }


def _inverse(matrix: jax.Array) -> jax.Array:
    """Inverts a positive definite matrix by elimination, which needs no pivoting there.

    A batch of these is a few operations on whole arrays, where LAPACK takes a call for each env.
    """
    size = len(matrix)

    def eliminate(index: int, rows: jax.Array) -> jax.Array:
        pivot = rows[index] / rows[index, index]
        return (rows - rows[:, index, None] * pivot).at[index].set(pivot)

    return jax.lax.fori_loop(0, size, eliminate, jnp.hstack([matrix, jnp.eye(size)]))[:, size:]
