"""Logs of known robots, from a plain loop in C MuJoCo, and what `identify` makes of them."""

import copy
import dataclasses
import os

import jax
import mujoco
import numpy as np
import pytest
import walker
import yaml

import ppo_freeze
from benchmarks import joint_logs
from ppo_freeze.config.commands import Logged
from ppo_freeze.errors import UsageError, UsageWarning
from ppo_freeze.identify.run import identify
from ppo_freeze.resolve.run import resolve_finetune
from ppo_freeze.sim.shifts.applied import shift_of
from ppo_freeze.sim.shifts.value import in_words, read_shifts


def found(robot, rows, folder, **how):
    log = joint_logs.write_log(folder / "log.csv", walker.NAMES, rows)
    return identify(ppo_freeze.load_env(robot).robot, Logged(log, **how))[0]


def assert_inside(result, hidden, names=walker.NAMES):
    assert result.latency.low <= hidden.latency <= result.latency.high
    for kind in joint_logs.KINDS:
        for name in names:
            estimate = result.joints[name][kind]
            assert estimate.low <= getattr(hidden, kind)[walker.NAMES.index(name)] <= estimate.high


@pytest.fixture(scope="module")
def fitted(robot, rows, tmp_path_factory):
    """From paths that are relative to a folder that is then left."""
    folder = tmp_path_factory.mktemp("fitted")
    joint_logs.write_log(folder / "log.csv", walker.NAMES, rows)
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
    for kind, widest in zip(joint_logs.KINDS, (0.2, 0.01, 0.1), strict=True):
        assert max(x[kind].high - x[kind].low for x in fitted.joints.values()) < widest
    assert fitted.error_before > 0.02 and fitted.error_after < 0.0012  # the noise is 0.001
    assert len(fitted.notes) == 1 and "The kd is the robot's file's" in fitted.notes[0]
    assert "# kd: 0.2, 0.3, 0.4, 0.5, as in" in fitted.path.read_text()
    assert fitted.facts["gyro"].startswith("none")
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


def test_a_label_counts_the_shifts_of_a_kind_only_if_they_are_many():
    four = ",".join(f"strength:{x}=0.5" for x in "abcd")
    many = ",".join(f"damping:{x}=0.5" for x in "abcdefghi")
    assert in_words(read_shifts(f"{four},{many}")) == f"{four},damping (9 entries)"


@pytest.mark.parametrize(
    ("kp", "kd", "gravity", "message"),
    [
        (0.75, 1, 1, r"not recorded with the kp .* fl_hip about 1[78]\.?\d* for 24, rl_hip"),
        ([1, 0.5, 1, 1], [1, 0.5, 1, 1], 1, r"taken: fl_hip about 1[12]\.?\d* for 24\.\n"),
        (1, 0.5, 1, "a lower kd than was taken"),
        (1, 1, -1, "gravity doesn't pull .* `upside_down`"),
    ],
)
def test_gains_that_the_log_belies_are_refused(servos, hidden, tmp_path, kp, kd, gravity, message):
    """The feet are heavy, since it is the limbs' weight that shows a wrong kp."""
    mjcf = walker.xml().replace('mass="0.05"', 'mass="0.8"').replace('"-2 2"', '"-20 20"')
    robot = walker.write(tmp_path, mjcf)
    servos = dataclasses.replace(servos, kp=walker.KP * kp, kd=walker.KD * kd)
    model = joint_logs.hidden_model(tmp_path / "walker.xml", servos, hidden)
    model.opt.gravity[2] *= gravity
    with pytest.raises(UsageError, match=message):
        found(robot, joint_logs.record(model, servos, hidden.latency, seconds=8), tmp_path)


def test_a_deploy_config_with_a_wheel_takes_a_numbered_log(robot, rows, hidden, tmp_path):
    """The wheel is last in the policy's order, which is not the model's."""
    config = {
        "model_name": "policy.onnx",
        "dt": 0.005,
        "decimation": 4,
        "num_of_dofs": 4,
        "joint_names": [f"{name}_hip" for name in walker.CORNERS],
        "joint_mapping": [3, 0, 2, 1],
        "wheel_indices": [3],
        "observations": ["dof_pos"],
        "default_dof_pos": walker.HOME.tolist(),
        "rl_kp": [40, 40, 40, 0],
        "rl_kd": [1] * 4,
        "action_scale": [0.25] * 4,
        "dof_pos_scale": 1,
        "dof_vel_scale": 1,
        "ang_vel_scale": 1,
        "commands_scale": [1] * 3,
        "num_observations": 4,
        "clip_obs": 100,
        "torque_limits": [4] * 4,
    }
    (tmp_path / "dog/trot").mkdir(parents=True)
    (tmp_path / "dog/base.yaml").write_text(yaml.safe_dump({"dog": config}))
    (tmp_path / "dog/trot/config.yaml").write_text(yaml.safe_dump({"dog/trot": config}))
    env = ppo_freeze.load_env(
        tmp_path / "dog/trot/config.yaml", model=str(robot.with_suffix(".xml"))
    )
    log = joint_logs.write_log(tmp_path / "log.csv", list("0123"), rows)
    logged = Logged(log, kp=[*walker.KP[:3], 0], kd=walker.KD.tolist(), joints="*")
    result = identify(env.robot, logged)[0]
    assert_inside(result, hidden, walker.NAMES[:3])
    assert result.facts["order"] == ", ".join(walker.NAMES)
    assert result.notes == ["Wheels are not fitted, and keep the model's values: fr_hip."]


def test_other_gains_uneven_times_gaps_and_a_robot_on_its_back(
    robot, model, servos, hidden, tmp_path
):
    model = copy.copy(model)
    model.opt.gravity[2] *= -1
    servos = dataclasses.replace(servos, kp=np.array([12, 12, 12, 15]), kd=0.8)
    rows = joint_logs.record(model, servos, hidden.latency, seconds=10, uneven=True, period=0.015)
    result = found(robot, rows, tmp_path, kp="*=12,fr_hip=15", kd=0.8, upside_down=True)
    assert_inside(result, hidden)
    assert result.error_after < 0.0012


def test_slow_motion_leaves_damping_and_latency_open_and_a_still_joint_alone(
    robot, model, servos, hidden, tmp_path
):
    def targets(now):
        return servos.home + np.array([0.3, 0.3, 0.3, 0]) * np.sin(2 * now)

    rows = joint_logs.record(model, servos, hidden.latency, seconds=8, targets=targets, noise=0.003)
    with pytest.warns(UsageWarning, match="no motion of fr_hip"):
        result = found(robot, rows, tmp_path)
    assert_inside(result, hidden, walker.NAMES[:3])
    assert "no motion of fr_hip" in result.notes[0] and "damping and latency" in result.notes[1]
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
    for kind in joint_logs.KINDS:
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

    model = joint_logs.hidden_model(tmp_path / "walker.xml", servos, hidden, fixed=False)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    if integrator == "implicitfast":  # which takes a servo's kd as it takes damping
        for name, kd in zip(walker.NAMES, walker.KD, strict=True):
            model.joint(name).damping += kd
        servos = dataclasses.replace(servos, kd=0)
    targets = iter(servos.home + 0.25 * actions)
    how = {"seconds": 0.8, "period": 0.02, "noise": 0, "targets": lambda now: next(targets)}
    rows = joint_logs.record(model, servos, hidden.latency, **how)
    np.testing.assert_allclose(moved, rows[:, 1:5], atol=1e-3)
