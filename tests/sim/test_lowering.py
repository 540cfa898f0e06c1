"""Each kind of operation that a step may use, through each printer, against JAX."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels import compile_library, cuda_on_the_host, on_the_cpu, trace

from ppo_freeze.sim.fused import FusionError, build
from ppo_freeze.sim.fused.opaque import EngineCall, engine_p

SIZE, ENVS = 6, 19


def index(x):
    """From -4 to 8, so sometimes out of range."""
    return jnp.floor(3 * x[0] + 2).astype(int)


def positive_definite(x):
    return jnp.outer(x, x) + jnp.diag(1 + x**2)


def halved_until_small(x):
    """Each env leaves the loop at its own time."""
    x, rounds = jax.lax.while_loop(
        lambda s: jnp.abs(s[0]).max() > 0.1, lambda s: (s[0] / 2, s[1] + 1), (x * x[0] ** 3, 0)
    )
    return x + rounds


def with_a_flag(x):
    def step(state, _):
        def go(x, _):
            return x + 0.5, x[0] < 1

        return jax.lax.cond(state[1], go, lambda *same: same, *state), None

    return jax.lax.scan(step, (x, x[1] < 1), length=4)[0][0]


def large_product(x):
    wide = jnp.sin(jnp.outer(jnp.arange(1.0, 21), jnp.concatenate([x, 2 * x, x + 1])))
    return (wide @ jnp.cos(wide).T).sum(axis=0)[:SIZE] + (wide.T @ (wide + 1)).sum(axis=1)[:SIZE]


def hessian(x):
    """As a solver's: symmetric, from a Jacobian with dense rows and nearly empty ones."""
    dense = jnp.sin(jnp.outer(jnp.arange(1.0, 41), jnp.concatenate([x, 2 * x, x + 1, x - 1])[:14]))
    jacobian = jnp.concatenate([dense, x[0] * jnp.eye(4, 14)])
    weights = jnp.cos(jacobian @ jnp.resize(x, 14))
    return ((jacobian.T * weights) @ jacobian * jnp.cos(jnp.arange(14.0))).sum(axis=1)[-SIZE:]


def key_of(x):
    return jnp.stack([index(x), index(x[1:])]).astype(jnp.uint32)


def random_numbers(x):
    first, second, third = jax.random.split(jax.random.fold_in(key_of(x), index(x[2:])), 3)
    whole = jax.random.randint(second, (SIZE,), -3, 10)
    return jax.random.uniform(first, (SIZE,)) + whole + jax.random.exponential(third)


def tree_shaped(x):
    """A matrix like a robot's, whose first row is its root's: in that order its factor is dense."""
    matrix = jnp.diag(3 + x**2).at[0, 1:].set(jnp.sin(x[1:])).at[1:, 0].set(jnp.sin(x[1:]))
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix), x)


def nested_loops(x):
    """One value never changes, one only the last round needs, and two swap."""

    def outer(state, _):
        a, b, same, _ = state
        b = jax.lax.fori_loop(0, 3, lambda i, b: jnp.sin(b) + i * same, b)
        return (b, a, same, jnp.cos(a * b)), None

    return sum(jax.lax.scan(outer, (x, x / 2, x[::-1], x), length=4)[0])


def cancelling_in_a_loop(x):
    """The loop's `(y + x * 3) - y` must not stand in for `3 * x` after it."""
    y = jax.lax.while_loop(lambda y: y[0] < 3, lambda y: (y + x + x + x - y) ** 2 + y + 1, x)
    return y / 10 + 3 * x


CASES = {
    "random numbers": random_numbers,
    "sparse solve": tree_shaped,
    "nested loops": nested_loops,
    "cancelling": cancelling_in_a_loop,
    "integer division": lambda x: x + jax.lax.div(7, index(x)) + 10 * jax.lax.rem(7, index(x)),
    "booleans": lambda x: x + jnp.maximum(x > 0, x[::-1] > 0) + 2 * ((x > 1) < (x > -1)),
    "round": lambda x: jnp.round(jnp.floor(4 * x) / 2),
    "scatter at run time": lambda x: x.at[index(x)].add(1.0).at[index(x[1:])].set(x[2]),
    "mapped gather": lambda x: jax.vmap(lambda r: r[index(r)] * r)(x.reshape(2, 3)).ravel(),
    "integer dot": lambda x: x.at[:3].set(x[:3] * jnp.dot(x[:3], jnp.array([0, 1, 2]))),
    "constant dot": lambda x: x * jnp.dot(np.float32([0.4, 0.3]), jnp.array([0, 1])),
    "integer power": lambda x: jax.lax.pow(x, jnp.full(6, 2)),
    "scatter": lambda x: x.at[jnp.array([0, 0, 9])].add(x[3:]),
    "signs": lambda x: jnp.where(x > 0, -x * -2, 0 - x) / 3,
    "moves": lambda x: jnp.cross(x.reshape(2, 3), jnp.array([0.0, -1.0, 1.0])).T.ravel()[::-1],
    "clip": lambda x: jnp.clip(x, -0.5, x.max()) + jnp.pad(x[:4], 1),
    "gather": lambda x: x * x[index(x)] + jnp.take(x, index(x), fill_value=7),
    "dynamic slice": lambda x: jnp.tile(jax.lax.dynamic_slice(x, [index(x)], [3]), 2),
    "sort": lambda x: jnp.sort(x) + jnp.argsort(jnp.floor(x)),
    "top k": lambda x: jnp.concatenate(jax.lax.top_k(jnp.floor(x), 3)),
    "argmax": lambda x: x + jnp.argmax(jnp.floor(x)) - 10 * jnp.argmin(jnp.floor(x)),
    "cumsum": jnp.cumsum,
    "cholesky": lambda x: jax.scipy.linalg.cho_solve(
        jax.scipy.linalg.cho_factor(positive_definite(x)), x
    ),
    "solve": lambda x: jax.scipy.linalg.solve(positive_definite(x), x, assume_a="pos"),
    "branch": lambda x: jax.lax.switch(index(x), [jnp.sin, jnp.cos, jnp.negative], x),
    "while": halved_until_small,
    "scan": lambda x: jax.lax.scan(lambda a, b: (a * b + 1, a), 1.0, x, reverse=True)[1],
    "scan with a flag": with_a_flag,
    "large product": large_product,
    "symmetric product": hessian,
}
STARTS = list(np.random.default_rng(0).uniform(-2, 2, (len(CASES), ENVS, SIZE)).astype("float32"))


@functools.cache
def program():
    """All cases in one, so that each printer's code is compiled once."""
    shapes = [jax.ShapeDtypeStruct((SIZE,), "float32")] * len(CASES)
    # An engine's sums may be reordered.
    as_an_engine = EngineCall("cases", every_case, lambda x: (x, {}), every_case, tuple(shapes))
    return trace(functools.partial(engine_p.bind, call=as_an_engine), shapes)


def every_case(*xs):
    return [case(x) for case, x in zip(CASES.values(), xs, strict=True)]


@pytest.mark.parametrize("run", [on_the_cpu, cuda_on_the_host])
def test_a_kernel_computes_what_jax_does(run, tmp_path):
    assert {"cycle", "repeat", "routine"} <= {program().graph.nodes[n].op for n in program().work}
    results, expected = run(program(), STARTS, tmp_path), jax.jit(jax.vmap(every_case))(*STARTS)
    for name, ours, theirs in zip(CASES, results, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * abs(theirs).max(), err_msg=name)


def test_an_empty_result_may_come_first(tmp_path):
    args = [np.zeros((ENVS, 0), "float32"), STARTS[0]]
    doubled = trace(lambda empty, x: [empty, 2 * x], [x[0] for x in args])
    np.testing.assert_array_equal(on_the_cpu(doubled, args, tmp_path)[1], 2 * STARTS[0])


@pytest.mark.by_hand
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_every_case(tmp_path):
    compile_library(program(), build.cuda_target("9.0"), tmp_path / "kernel.so")
    assert b"step_envs" in (tmp_path / "kernel.so").read_bytes()


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (jax.lax.erf, "`erf`"),
        (lambda x: x + (1 << index(x)), "shift by a run-time count"),
        (lambda x: x + jnp.cumsum(x[:0]).sum(), "`cumsum`"),
    ],
)
def test_an_operation_that_kernels_lack_is_named(case, name):
    with pytest.raises(FusionError, match=name):
        trace(lambda x: [case(x)], [jax.ShapeDtypeStruct((SIZE,), "float32")])
