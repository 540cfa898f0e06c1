"""Logs of known robots, from a plain loop in C MuJoCo, and what `identify` makes of them."""

import copy
import dataclasses
import os

import identify as benchmark
import jax
import mujoco
import numpy as np
import pytest
import walker

import ppo_freeze
from ppo_freeze.config.commands import Logged
from ppo_freeze.errors import UsageWarning
from ppo_freeze.identify.run import identify
from ppo_freeze.resolve.run import resolve_finetune
from ppo_freeze.sim.shifts.applied import shift_of
from ppo_freeze.sim.shifts.value import in_words


def found(robot, rows, folder, **how):
    log = benchmark.write_log(folder / "log.csv", walker.NAMES, rows)
    return identify(ppo_freeze.load_env(robot).robot, Logged(log, **how))[0]


def assert_inside(result, hidden, names=walker.NAMES):
    assert result.latency.low <= hidden.latency <= result.latency.high
    for kind in benchmark.KINDS:
        for name in names:
            estimate = result.joints[name][kind]
            assert estimate.low <= getattr(hidden, kind)[walker.NAMES.index(name)] <= estimate.high


@pytest.fixture(scope="module")
def fitted(robot, rows, tmp_path_factory):
    """From paths that are relative to a folder that is then left."""
    folder = tmp_path_factory.mktemp("fitted")
    benchmark.write_log(folder / "log.csv", walker.NAMES, rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        (folder / "policy.onnx").touch()
        return ppo_freeze.identify_robot(
            "log.csv",
            env=os.path.relpath(robot),
            env_args={"model": os.path.relpath(robot.with_suffix(".xml"))},
            base="policy.onnx",
            out=folder / "new/fitted.toml",
        )


def test_the_hidden_values_are_found_in_narrow_ranges(fitted, hidden):
    assert_inside(fitted, hidden)
    assert fitted.latency.best == pytest.approx(hidden.latency, abs=0.001)
    for kind, widest in zip(benchmark.KINDS, (0.2, 0.01, 0.1), strict=True):
        assert max(x[kind].high - x[kind].low for x in fitted.joints.values()) < widest
    assert fitted.error_before > 0.02 and fitted.error_after < 0.0012  # the noise is 0.001
    assert not fitted.notes
    assert fitted.plot.read_bytes().startswith(b"\x89PNG")
    assert "0.2, 0.3, 0.4, 0.5, as in the robot's file" in repr(fitted)


def test_the_config_is_a_repair_under_those_ranges_from_any_folder(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = resolve_finetune({"config": fitted}).config.settings
    assert os.path.isfile(values["base"]) and values["freeze"] == ("Encoder_0", "BCModel_0")
    assert values["unshifted_share"] > 0  # only a repair has it
    env = ppo_freeze.load_env(values["env"], shift=values["env_shift"], **values["env_args"])
    wanted = {"latency": fitted.latency[1:3]}
    for name, estimates in fitted.joints.items():
        wanted |= {f"{kind}:{name}": x[1:3] for kind, x in estimates.items()}
    assert {x.shift.name: x.shift.values for x in shift_of(env).entries} == wanted
    label = in_words([x.shift for x in shift_of(env).entries])
    assert label.endswith("damping (4 entries),armature (4 entries),joint_friction (4 entries)")


def test_other_gains_uneven_times_gaps_and_a_robot_on_its_back(
    robot, model, servos, hidden, tmp_path
):
    model = copy.copy(model)
    model.opt.gravity[2] *= -1
    servos = dataclasses.replace(servos, kp=np.array([12, 12, 12, 15]), kd=0.8)
    rows = benchmark.record(model, servos, hidden.latency, seconds=10, uneven=True, period=0.015)
    result = found(robot, rows, tmp_path, kp="*=12,fr_hip=15", kd=0.8, upside_down=True)
    assert_inside(result, hidden)
    assert result.error_after < 0.0012


def test_slow_motion_leaves_damping_and_latency_open_and_a_still_joint_alone(
    robot, model, servos, hidden, tmp_path
):
    def targets(now):
        return servos.home + np.array([0.3, 0.3, 0.3, 0]) * np.sin(2 * now)

    rows = benchmark.record(model, servos, hidden.latency, seconds=8, targets=targets, noise=0.003)
    with pytest.warns(UsageWarning, match="no motion of fr_hip"):
        result = found(robot, rows, tmp_path)
    assert_inside(result, hidden, walker.NAMES[:3])
    assert "damping and latency" in result.notes[0]
    assert not any("fr_hip" in str(shift) for shift in result.shifts)


def test_the_held_out_pieces_have_no_part_in_the_fit(fitted, robot, rows, tmp_path):
    rows = rows.copy()
    rows[(rows[:, 0] > 3) & (rows[:, 0] < 3.6), 1:5] += 0.1
    result = found(robot, rows, tmp_path)
    assert result.joints == fitted.joints and result.error_after > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("integrator", ["Euler", "implicitfast"])
def test_the_shifted_env_moves_as_the_fitted_model_does(servos, hidden, tmp_path, integrator):
    """Both float, so only the joints' values and the latency act. The model has no friction."""
    mjcf = walker.xml().replace("<option", f'<option gravity="0 0 0" integrator="{integrator}"')
    mjcf = mjcf.replace("<joint armature", '<joint damping="2" armature')
    shifts = [f"latency={hidden.latency}..{hidden.latency}"]
    for kind in benchmark.KINDS:
        values = zip(walker.NAMES, getattr(hidden, kind), strict=True)
        shifts += [f"{kind}:{name}={x}..{x}" for name, x in values]
    file = walker.write(tmp_path, mjcf, start={"joints": 0}, physics={"iterations": 10})
    env = ppo_freeze.load_env(file, shift=",".join(shifts))
    state = jax.jit(env.reset)(jax.random.PRNGKey(0))
    data = state.pipeline_state
    state = state.replace(pipeline_state=data.replace(qpos=data.qpos.at[2].add(1)))
    actions = 0.25 * np.sin(0.5 * np.arange(40)[:, None] + np.arange(4))
    step, moved = jax.jit(env.step), []
    for action in actions:
        moved.append(state.pipeline_state.qpos[env.robot.qpos])
        state = step(state, action)

    model = benchmark.hidden_model(tmp_path / "walker.xml", servos, hidden, fixed=False)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    if integrator == "implicitfast":  # which takes a servo's kd as it takes damping
        for name, kd in zip(walker.NAMES, walker.KD, strict=True):
            model.joint(name).damping += kd
        servos = dataclasses.replace(servos, kd=0)
    targets = iter(servos.home + 0.25 * actions)
    how = {"seconds": 0.8, "period": 0.02, "noise": 0, "targets": lambda now: next(targets)}
    rows = benchmark.record(model, servos, hidden.latency, **how)
    np.testing.assert_allclose(moved, rows[:, 1:5], atol=1e-3)
