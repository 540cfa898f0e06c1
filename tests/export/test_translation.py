"""What a user's own module may do, in onnxruntime and in torch against JAX."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from ppo_freeze.errors import UsageError
from ppo_freeze.export.controller import Controller
from ppo_freeze.onnx.from_jax.model import OnnxExport
from ppo_freeze.onnx.from_jax.translate import policy_to_model

RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(-1, 1, (3, 5, 4, 2)).astype(np.float32)


def weights(*shape):
    return RNG.uniform(-0.5, 0.5, shape).astype(np.float32)


def layer(module):
    shapes = jax.eval_shape(module.init, jax.random.PRNGKey(0), IMAGES)
    variables = jax.tree.map(lambda x: weights(*x.shape), shapes)
    return lambda x: module.apply(variables, x)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, grad: (grad,))
MATRIX, STACK, KERNEL = weights(3, 5), weights(5, 2, 3), weights(3, 2, 2, 2)
DILATED = (1, 2, 2, 1), (1, 1, 2, 1), "SAME", None, (1, 3, 1, 1)  # the settings of a window

# Each takes [batch, 5, 4, 2], and gives a list of arrays.
USES = {
    "functions": lambda x: [
        *(f(x) for f in (jnp.sin, jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctan)),
        *(f(x / 2) for f in (jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.arctanh, jax.lax.erf)),
        *(f(3 * x) for f in (jnp.floor, jnp.ceil, jnp.round, jnp.sign)),
        *(jnp.arccosh(x + 3), x**3, 2**x, (x + 2) ** -2, x % 0.3, jax.lax.clamp(-0.2, x, 0.4)),
        *(nn.gelu(x, approximate=False), jnp.arctan2(x[..., 0], x[..., 1])),
        jnp.arctan2(nn.relu(x[..., 0]), nn.relu(x[..., 1])),
    ],
    "logic": lambda x: [
        *((x > 0) & (x <= 0.5), (x < 0) | ~(x >= 0.5), (x > 0) ^ (x > 0.5)),
        *(jnp.where(x > 0, x > 0.5, x < -0.5), jnp.isfinite(jnp.log(x))),
        *(jnp.nan_to_num(jnp.sqrt(x)), (x > 0).any(-1), (x > 0).all(-1), (9 * x).astype(int) // 2),
    ],
    "indexing": lambda x: [
        *(x[:, 1], x[:, -1, ::2], x[:, ::-1], x[:, np.array([3, 0, 3])], x.at[:, 2].set(1.0)),
        *(x.at[:, :2].set(x[:, 3:]), jnp.roll(x, 1, 2), jnp.take(x, np.array([1]), axis=3)),
        jax.lax.dynamic_update_slice_in_dim(x, jax.lax.dynamic_slice_in_dim(x, 3, 2, 1), 0, 1),
    ],
    "shapes": lambda x: [
        *(jnp.tile(x, (1, 2, 1, 1)), jnp.repeat(x, 2, -1), x.transpose(0, 3, 1, 2)),
        *(jnp.stack([x, -x]).max(0), *jnp.unstack(x, axis=-1), *jnp.split(x, [1], axis=2)),
        *(jnp.pad(x, [(0, 0), (1, 2), (0, 0), (0, 1)], constant_values=7), x.reshape(-1, 2) + 1),
        jnp.concatenate([x, jnp.ones_like(x), x[:, :0]], axis=1),
    ],
    "reductions": lambda x: [
        *(x.min((1, 3)), x.prod(-1), x.argmax(1), x.argmin(2), x.cumsum(1), x.std((1, 2, 3))),
        *(jnp.linalg.norm(x, axis=-1), jax.lax.cumsum(x, 2, reverse=True)),
        jax.vmap(lambda row: row.sum() * row)(x),
    ],
    "products": lambda x: [
        jnp.einsum("bhwc,bhvc->bwv", x, x),
        jnp.einsum("oh,bhwc->bowc", MATRIX, x),
        jnp.einsum("bhwc,hco->bhwo", x, STACK),
        jnp.einsum("bh,bh->b", x[:, :, 0, 0], x[:, :, 1, 1]),
        jax.lax.dot_general(MATRIX, x[:, :, 0, 0], (([1], [1]), ([], []))).T,
    ],
    "windows": lambda x: [
        nn.avg_pool(x, (2, 3), (2, 1), "SAME"),
        nn.max_pool(x, (3,), (2,), "SAME"),
        jax.lax.reduce_window(x, -np.inf, jax.lax.max, *DILATED),
        jax.lax.reduce_window(x, 0.0, jax.lax.add, *DILATED),
        jax.lax.conv(x.transpose(0, 3, 1, 2), KERNEL, (1, 2), "VALID"),
    ],
    "calls": lambda x: [jax.checkpoint(jnp.sin)(x), doubled(x), nn.relu(x), nn.relu(-x)],
}
LAYERS = {
    "attention": nn.MultiHeadDotProductAttention(2, qkv_features=4),
    "group_norm": nn.GroupNorm(2),
    "rms_norm": nn.RMSNorm(),
    "grouped_conv": nn.Conv(4, (2, 2), kernel_dilation=2, feature_group_count=2),
    "conv_of_several_images": nn.Conv(3, (3,), padding="CIRCULAR"),
}


def controller_of(use):
    def act(_, __, x):
        return jnp.concatenate([y.reshape(len(x), -1).astype(float) for y in use(x)], axis=1)

    networks = SimpleNamespace(
        policy_network=SimpleNamespace(apply=act),
        parametric_action_distribution=SimpleNamespace(mode=lambda x: x),
    )
    return Controller(networks, None, None, IMAGES.shape[1:])


@functools.cache
def traced_and_run(use):
    controller = controller_of(use)
    return controller, jax.jit(controller.step)({"obs": IMAGES})[0]


def torchscript_export(controller, base):
    pytest.importorskip("torch")
    from ppo_freeze.onnx.to_torch.module import TorchScriptExport

    return TorchScriptExport(controller, base, {})


def assert_translated(use, export=OnnxExport):
    controller, expected = traced_and_run(use)
    deployment = export(controller, None)
    model = deployment.load(deployment.serialize())
    np.testing.assert_allclose(model({"obs": IMAGES})[0], expected, rtol=0, atol=1e-5)


@functools.cache
def use_of_layer(name):
    apply = layer(LAYERS[name])
    return lambda x: [apply(x)]


@pytest.mark.parametrize("export", [OnnxExport, torchscript_export])
@pytest.mark.parametrize("name", USES)
def test_jaxs_functions_are_translated(name, export):
    assert_translated(USES[name], export)


@pytest.mark.parametrize("export", [OnnxExport, torchscript_export])
@pytest.mark.parametrize("name", LAYERS)
def test_flaxs_layers_are_translated(name, export):
    assert_translated(use_of_layer(name), export)


def test_a_primitive_needs_no_translation_if_it_is_unused_or_sees_only_weights():
    assert_translated(lambda x: [jnp.sort(x), x * jnp.sort(MATRIX[0, :2])][1:])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1), "'gather' with indices"),
        (lambda x: jnp.take(x, np.array([9]), axis=1), "'gather' with indices out of bounds"),
        (lambda x: x.astype(jnp.bfloat16), "in bfloat16"),
        (lambda x: x.astype(int) & 1, "'and' on integers"),
        (lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y * y, x), "'scan'"),
        (lambda x: layer(nn.ConvTranspose(2, (2, 2), 2))(x), "transposed"),
    ],
)
def test_a_use_with_no_translation_is_named(use, message):
    with pytest.raises(UsageError, match=f"(?s){message}.*jaxexport"):
        policy_to_model(controller_of(lambda x: [use(x)]))
