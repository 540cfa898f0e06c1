import functools

import jax
import numpy as np
import pytest
import toy

import ppo_freeze
from ppo_freeze.networks.residual import with_residual_scale

OBS = np.random.default_rng(0).normal(size=(64, 27)).astype(np.float32)


def test_the_bundled_base_is_small_and_names_no_folder(root):
    files = [x for x in (root / "ppo_freeze/pretrained/ant").rglob("*") if x.is_file()]
    assert 0 < sum(file.stat().st_size for file in files) < 1e6
    assert not any(b"/tmp" in file.read_bytes() for file in files)


def test_a_new_residual_acts_as_its_base_and_samples_are_clipped_after_scoring():
    networks = ppo_freeze.make_residual_networks(27, 8, base="ant", init_noise_std=2.0)
    variables = networks.policy_network.init(jax.random.PRNGKey(0))
    # Compiled, as load_policy is: JAX rounds differently when it runs one operation at a time.
    logits = jax.jit(lambda obs: networks.policy_network.apply(None, variables, obs))(OBS)
    actions = networks.parametric_action_distribution
    base = ppo_freeze.load_policy("ant")(OBS)
    np.testing.assert_allclose(actions.mode(logits), base, atol=1e-6)
    raw = actions.sample_no_postprocessing(logits, jax.random.PRNGKey(1))
    assert abs(raw).max() > 1
    assert (actions.postprocess(raw) == np.clip(raw, -1, 1)).all()
    expected = np.sum(-(((raw - base) / 2) ** 2) / 2 - np.log(2 * np.sqrt(2 * np.pi)), axis=-1)
    np.testing.assert_allclose(actions.log_prob(logits, raw), expected, rtol=1e-5)


def test_a_frozen_base_acts_the_same_while_the_residuals_normalizer_moves(tmp_path):
    toy.train(2, out=tmp_path / "base", run_evals=False)
    factory = functools.partial(ppo_freeze.make_residual_networks, base=tmp_path / "base")
    make_policy, (normalizer, policy, _), metrics = toy.train(
        3,
        toy.Point(gain=1.0),
        network_factory=factory,
        freeze="Encoder_0,BCModel_0",
        residual_scale=[(0, 1.0), (2 * toy.STRIDE, 0.5)],
        out=tmp_path / "run",
        run_evals=False,
    )

    def act(scale):
        scaled = with_residual_scale(policy, scale)
        return make_policy((normalizer, scaled), deterministic=True)(OBS[:, :4], None)[0]

    assert normalizer.count.lo == 4 * toy.STRIDE
    assert metrics["training/first_ratio_error"] < 1e-5
    base = ppo_freeze.load_policy(tmp_path / "base")(OBS[:, :4])
    np.testing.assert_allclose(act(0.0), base, atol=1e-6)
    assert abs(act(0.5) - base).max() > 0.01
    tuned = ppo_freeze.load_policy(tmp_path / "run")(OBS[:, :4])
    np.testing.assert_allclose(tuned, act(0.5), atol=1e-6)
    with pytest.raises(ValueError, match="already has a residual"):
        ppo_freeze.make_residual_networks(4, 2, base=tmp_path / "run")


def test_a_base_for_another_env_is_refused():
    with pytest.raises(ValueError, match=r"takes 27 observations and gives 8.* has 4 and 2"):
        ppo_freeze.make_residual_networks(4, 2, base="ant")
