"""From an ONNX file through training, and back into the script that ran the file."""

import os
import shutil

import numpy as np
import onnx
import pytest
import toy
from onnx_files import Net, expected, observations, playground_policy, save, session

import ppo_freeze
from ppo_freeze.evaluation.base import base_of
from ppo_freeze.policies import networks_of
from ppo_freeze.store.policy import read_policy

UNTRAINED = "--num-timesteps", 0, "--no-run-evals"


class Privileged(toy.Point):
    def _obs(self, place):
        return {"proprio": super()._obs(place), "privileged_state": 3 + place**2}


ENV = "--env", f"{__file__}:Privileged"


def close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, atol=1e-5)


def succeeds(cli, *arguments):
    status, out, error = cli(*arguments)
    assert status == 0, error
    return out


def interface(path):
    model = onnx.load(path)
    theirs = [each for each in model.metadata_props if each.key != "ppo_freeze.residual_bound"]
    return list(model.graph.input), list(model.graph.output), theirs


def critics_key(run):
    return read_policy(run, "run").description.options["value_obs_key"]


@pytest.mark.slow
def test_a_run_outlives_its_file_and_exports_with_its_interface(cli):
    model, obs = playground_policy(), observations(5, 4)
    onnx.helper.set_model_props(model, {"joint_names": "hip,knee"})
    wanted, theirs = expected(save(model, "p.onnx"), obs=obs), interface("p.onnx")
    before = read_policy("p.onnx", "path").weights.policy
    short = "--num-timesteps", toy.STRIDE, "--keep-checkpoints", 2, "--no-run-evals"
    frozen = "--freeze", "Encoder_0/Dense_1"
    succeeds(cli, "train", *ENV, "--base", "p.onnx", *frozen, *short, "--no-check", "--out", "run")
    os.remove("p.onnx")
    succeeds(cli, "train", "--resume", "run", "--num-timesteps", 2 * toy.STRIDE)

    close(ppo_freeze.load_policy("run/checkpoints/000000000000")(obs), wanted)
    saved = read_policy("run", "run")
    assert critics_key("run") == "privileged_state"
    old, new = before["params"]["Encoder_0"], saved.weights.policy["params"]["Encoder_0"]
    assert toy.same(old["Dense_1"], new["Dense_1"]) and not toy.same(old["Dense_0"], new["Dense_0"])
    assert toy.same(before["constants"], saved.weights.policy["constants"]["Encoder_0"])
    filmed = base_of(saved, networks_of(saved, None)[1]).policy
    assert toy.same(filmed["params"]["Encoder_0"], old)

    trained = ppo_freeze.load_policy("run")(obs)
    assert np.abs(trained - wanted).max() > 1e-3
    succeeds(cli, "export", "run", "--out", "new.onnx")
    assert interface("new.onnx") == theirs
    close(expected("new.onnx", obs=obs), trained)
    close(ppo_freeze.load_policy("new.onnx")(obs), trained)


def test_a_file_is_inspected_and_recorded_in_an_env(cli):
    save(playground_policy(), "p.onnx")
    assert "4x8, 8x8" in succeeds(cli, "inspect", "p.onnx")
    succeeds(cli, "collect", "p.onnx", *ENV, "--episodes", 2, "--episode-length", 3)
    demos = np.load("demos.npz")
    close(demos["actions"], expected("p.onnx", obs=demos["observations/proprio"]))


def test_init_from_takes_the_file_as_it_is_and_flags_shape_the_rest(cli):
    obs, start = observations(5, 4), ("train", *ENV, "--init-from", "p.onnx", *UNTRAINED)
    save(playground_policy(), "p.onnx")
    succeeds(cli, *start, "--init-noise-std", 0.5, "--out", "run")
    close(ppo_freeze.load_policy("run")(obs), expected("p.onnx", obs=obs))
    noise = read_policy("run", "run").weights.policy["params"]["Noise_0"]["log_std"]
    close(np.exp(noise), 0.5)
    assert critics_key("run") == "privileged_state"
    status, _, error = cli(*start, "--policy-hidden-layer-sizes", 8)
    assert status == 2 and "takes the imported policy as it is" in error


def test_a_loaded_critic_keeps_its_key(cli):
    save(playground_policy(), "p.onnx")
    start = "train", *ENV, "--base", "p.onnx", *UNTRAINED
    succeeds(cli, *start, "--value-obs-key", "proprio", "--out", "run")
    succeeds(cli, *start, "--init-from", "run", "--out", "next")
    assert critics_key("next") == "proprio"
    networks = ppo_freeze.make_residual_networks({"a": 4, "privileged_state": 2}, 2, base="p.onnx")
    assert networks.options["value_obs_key"] == "a"


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.slow
def test_an_export_keeps_the_files_other_inputs_and_outputs(opset, cli, point):
    net = Net(opset)
    action = net.dense(net.Concat("place", net.Flatten("scaled"), axis=1), 4, 2)
    pose = net.Gather(net.random(9, 3), net.Cast("time", to=onnx.TensorProto.INT64))
    inputs = {"place": [1, 2], "time": [1], "scaled": [1, 1, 2]}
    model = net.model(inputs, {"pose": pose, "actions": action})
    model.graph.node.append(onnx.helper.make_node("Neg", ["actions"], ["mirrored"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("mirrored", 1, [1, 2]))
    save(model, "p.onnx")
    succeeds(cli, "train", "--env", point, "--base", "p.onnx", *UNTRAINED, "--out", "run")
    succeeds(cli, "export", "run", "--out", "new.onnx")
    assert interface("new.onnx") == interface("p.onnx")
    feed = {name: observations(*shape) for name, shape in inputs.items()}
    feed["time"] = np.float32([4])
    for ours, theirs in zip(
        *(session(x).run(None, feed) for x in ("new.onnx", "p.onnx")), strict=True
    ):
        close(ours, theirs)


@pytest.mark.slow
def test_a_file_that_reads_two_keys_trains_and_goes_back_as_one_input(cli):
    obs = observations(5, 6)
    net = Net()
    head = net.dense("obs", 6, 2)
    outputs = {"actions": head, "joint_targets": net.Mul(head, 0.25)}
    save(net.model({"obs": [1, 6]}, outputs), "p.onnx")
    start = "--base", "p.onnx", "--assume", "policy_obs_key=privileged_state+proprio"
    short = "--num-timesteps", toy.STRIDE, "--no-run-evals", "--no-check"
    succeeds(cli, "train", *ENV, *start, *short, "--out", "run")
    succeeds(cli, "export", "run", "--out", "new.onnx")
    assert interface("new.onnx") == interface("p.onnx")
    trained = ppo_freeze.load_policy("run")({"privileged_state": obs[:, :2], "proprio": obs[:, 2:]})
    assert np.abs(trained - expected("p.onnx", obs=obs)).max() > 1e-3
    close(expected("new.onnx", "actions", obs=obs), trained)
    close(expected("new.onnx", "joint_targets", obs=obs), 0.25 * trained)


def test_flags_name_the_tensors_of_any_export(cli, samples):
    save(playground_policy(), "p.onnx")
    shutil.copytree(samples / "ppo_brax0142", "brax")
    obs, names = observations(5, 4), ("--input-names", "x", "--output-names", "y")
    for source in ("p.onnx", "brax"):
        succeeds(cli, "export", source, *names, "--any-batch", "--out", f"{source}.onnx")
        (actions,) = session(f"{source}.onnx").run(["y"], {"x": obs})
        close(actions, ppo_freeze.load_policy(source)(obs))
    for flags, message in [
        (("--input-names", "x,z"), "expected a name for each of obs"),
        (("--input-names", "continuous_actions"), "two tensors would be named"),
        ((*names, "--out", "p.jaxexport"), "is for .onnx files"),
    ]:
        status, _, error = cli("export", "p.onnx", *flags)
        assert status == 2 and message in error


def test_an_output_like_the_action_that_stays_the_files_is_pointed_out(cli):
    net = Net()
    outputs = {"actions": net.dense("obs", 4, 2), "second_head": net.dense("obs", 4, 2)}
    save(net.model({"obs": [1, 4]}, outputs), "p.onnx")
    status, _, error = cli("export", "p.onnx")
    assert status == 0 and "second_head is still the imported file's" in error


def test_cloning_goes_on_from_a_file(cli):
    save(playground_policy(), "p.onnx")
    obs, actions = observations(64, 4), np.full((64, 2), 0.5, np.float32)
    np.savez("demos.npz", observations=obs, actions=actions)
    succeeds(
        cli, "bc", "--demos", "demos.npz", "--init-from", "p.onnx", "--epochs", 3, "--out", "bc"
    )
    before, after = (ppo_freeze.load_policy(x)(obs) - actions for x in ("p.onnx", "bc"))
    assert np.square(after).mean() < np.square(before).mean()
