"""Reading logs as people save them, and refusing those that can't identify a robot."""

import re

import numpy as np
import pytest
import walker

import ppo_freeze
from benchmarks import joint_logs
from ppo_freeze import UsageError
from ppo_freeze.config.commands import Logged
from ppo_freeze.identify.log import read_log
from ppo_freeze.identify.run import identify

SPELLINGS = {"hip_joint": ["hip"], "knee_joint": ["knee"]}
HEADER = "time,position.hip_joint,position.knee_joint,target.hip_joint,target.knee_joint"
BODY = "0.0,0.1,0.2,0.3,0.4\n0.5,1.1,1.2,1.3,1.4\n"
POSITIONS, TARGETS = np.array([[[0.1, 0.2], [1.1, 1.2]], [[0.3, 0.4], [1.3, 1.4]]])


def read(tmp_path, content, order=()):
    path = tmp_path / "log"
    if isinstance(content, str):
        path.write_text(content)
    else:
        with path.open("wb") as file:
            np.savez(file, time=[0, 0.5], **content)
    return read_log(path, SPELLINGS, list(SPELLINGS), order)


@pytest.mark.parametrize(
    ("content", "order"),
    [
        (f"{HEADER}\n{BODY}", ()),
        (
            f"Monday's log\n\n{HEADER.upper()}\n\n{BODY}".replace(",", ";")
            .replace("0.", "0,")
            .replace("1.", "1,"),
            (),
        ),
        (f"Time (s),hip q,knee q,hip q_des (rad),knee q_des (rad)\n{BODY}", ()),
        ("t_ms,q0,q1,q_des0,q_des1\n7000,0.2,0.1,0.4,0.3\n7500,1.2,1.1,1.4,1.3", ("k*", "h*")),
        (f"{HEADER}\n0.0,9,9,9,9\n{BODY}0.7,,1,1,1\n0.9,1,nan,1,1\n", ()),
        (f"{HEADER},position.tail,note\n" + BODY.replace("\n", ",0,fine\n"), ()),
        (
            {"position": POSITIONS[:, ::-1], "target": TARGETS[:, ::-1], "joints": ["knee", "hip"]},
            (),
        ),
        (f"{HEADER},q0,q1,pos_0,hip_q_deg\n" + BODY.replace("\n", ",1,1,1,1\n"), ()),
        (f"{HEADER}\n-0.5,0,0,1,1\n{BODY}1.0,2.1,2", ()),
        (
            "t,q0,q1,q2,q_des0,q_des1,q_des2\n0,9,.1,.2,9,.3,.4\n.5,9,1.1,1.2,9,1.3,1.4",
            ("-", "hip", "Knee"),
        ),
        ({"dof_pos": POSITIONS, "des_dof_pos": TARGETS}, ("*",)),
        (dict(zip(HEADER.split(",")[1:], [*POSITIONS.T, *TARGETS.T], strict=True)), ()),
    ],
)
def test_each_form_of_a_log_gives_the_same_rows(tmp_path, content, order):
    log = read(tmp_path, content, order)
    np.testing.assert_allclose(log.times, [0, 0.5])
    np.testing.assert_allclose([log.positions, log.targets], [POSITIONS, TARGETS], 1e-6)


def test_times_since_1970_keep_their_milliseconds(tmp_path):
    body = BODY.replace("0.0,", "1767225600.001,").replace("0.5,", "1767225600.003,")
    assert read(tmp_path, f"{HEADER}\n{body}").times[1] == pytest.approx(0.002, abs=1e-6)


@pytest.mark.parametrize(
    ("content", "order", "message"),
    [
        (f"{HEADER.replace('target.knee', 'torque.knee')}\n{BODY}", (), "no target for knee_joint"),
        (f"{HEADER.replace('knee', 'kne')}\n{BODY}", (), "kne_joint, but .* mean 'knee_joint'"),
        (f"{HEADER.replace('time', 'step')}\n{BODY}", (), "no column named time"),
        (f"{HEADER},q.hip\n" + BODY.replace("\n", ",0\n"), (), "position of hip_joint twice"),
        (f"{HEADER}\n{BODY}{BODY}", (), "time goes back at line 4"),
        (f"{HEADER}\n{BODY}1,1,off,1,1", (), "line 4, column position.knee_joint is 'off'"),
        (f"{HEADER}\n{BODY}1,1,inf,1,1", (), "line 4, column position.knee_joint is inf"),
        (f"{HEADER}\n", (), "it has no rows"),
        (f"{HEADER}\n0,1,1,1,\n1,1,1,1,", (), "no row has a target for knee_joint"),
        (BODY, (), "header like time,position.JOINT"),
        (f"{HEADER}\n{BODY}", ("*",), "`joints` has no effect"),
        (f"t,q0,q1,q_des0,q_des1\n{BODY}", (), "q0 doesn't name its joints"),
        (f"t,q1,q2,q_des1,q_des2\n{BODY}", ("*",), "has q2, but .* numbered from 0"),
        (HEADER.replace("_joint", " (deg)") + f"\n{BODY}", (), r"hip \(deg\) is in degrees"),
        (f"t,hip_q_deg,knee_q_deg,hip_target,knee_target\n{BODY}", (), "hip_q_deg is in degrees"),
        (f"{HEADER}\n" + "1.7672256e9,1,1,1,1\n" * 3, (), "time was saved with too few digits"),
        (f"{HEADER}\n0,1,1,,\n1,,,1,1\n", (), "positions in the same row as the targets"),
        (f"{HEADER}\n0,1,1\n{BODY}", (), "line 2 has 3 cells"),
        ({"log/data.pkl": [0]}, (), "it is a PyTorch file"),
        ({"q": POSITIONS, "target": TARGETS, "joints": ["knee", "hip"]}, ("*",), "has no effect"),
        ({"q": POSITIONS, "target": TARGETS}, (), "q doesn't name its joints"),
        ({"q": POSITIONS, "target": TARGETS}, ("hip*",), "2 values in a row, for the 1 joints"),
        ({"q": POSITIONS[:1], "target": TARGETS}, ("*",), r"shape \(1, 2\), but there are 2 times"),
    ],
)
def test_a_log_that_is_unclear_is_refused_by_its_cause(tmp_path, content, order, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content, order)


@pytest.fixture(scope="module")
def built(robot):
    return ppo_freeze.load_env(robot).robot


def scaled(rows, time=1.0, positions=1.0, targets=1.0):
    return rows * np.repeat([time, positions, targets], [1, 4, 4])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: scaled(x, 1, 57.3, 57.3), "positions seem to be in degrees"),
        (lambda x: scaled(x, targets=57.3), "targets seem to be in degrees"),
        (lambda x: x + 2 * np.eye(9)[2], "position of fl_hip is 2.*name, sign and zero"),
        (lambda x: scaled(x, time=1000), "10 s apart.*time_ms"),
        (lambda x: scaled(x, positions=0, targets=0), "no motion: no joint's target"),
        (lambda x: scaled(x, positions=0), "no motion: the targets vary, but the positions don't"),
        (lambda x: x[:200], "too short: it lasts 1.99 s"),
        (lambda x: x[np.arange(len(x)) % 40 < 30], "too short.*19 gaps"),
    ],
)
def test_a_log_that_cannot_identify_is_refused_by_its_cause(built, rows, tmp_path, spoil, message):
    log = joint_logs.write_log(tmp_path / "log.csv", walker.NAMES, spoil(rows))
    with pytest.raises(UsageError, match=message):
        identify(built, Logged(log))


@pytest.mark.parametrize(
    ("title", "unit"), [("gyro", 1), ("imu_state.gyroscope[0]", 1), ("gyro_0 (deg/s)", 57.3)]
)
def test_a_gyro_on_every_second_row_shows_that_the_base_moved(built, rows, tmp_path, title, unit):
    arrays = {"time": rows[:, 0], "q": rows[:, 1:5], "target": rows[:, 5:], "joints": walker.NAMES}
    arrays[title] = unit * np.outer(np.sin(5 * rows[:, 0]), [0, 0.5, 0])
    arrays[title][::2] = np.nan
    np.savez(tmp_path / "log.npz", **arrays)
    with pytest.raises(UsageError, match=r"the base moves: its gyro reads 0\.3"):
        identify(built, Logged(tmp_path / "log.npz"))


def test_a_latency_past_the_limit_is_refused(built, model, servos, tmp_path):
    rows = joint_logs.record(model, servos, 0.22, seconds=6, targets=joint_logs.sweep(servos, 10))
    with pytest.raises(UsageError, match="the limit of the latency"):
        identify(built, Logged(joint_logs.write_log(tmp_path / "log.csv", walker.NAMES, rows)))


def test_a_robot_on_the_floor_is_refused_and_nothing_is_written(
    cli, robot, servos, hidden, tmp_path
):
    model = joint_logs.hidden_model(robot.with_suffix(".xml"), servos, hidden, fixed=False)
    model.qpos0[2] = 0.23
    slow = joint_logs.sweep(servos, 40)
    rows = joint_logs.record(model, servos, hidden.latency, seconds=6, targets=slow)
    log = joint_logs.write_log(tmp_path / "log.csv", walker.NAMES, rows)
    status, _, error = cli("identify", log, "--env", robot)
    assert status == 2 and "the base seems to have moved" in error
    assert list(tmp_path.iterdir()) == [log]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--env: expected a legged robot's file"),
        ("--env ant", "--env: expected a legged robot's file.*'ant'"),
        ("--env {} --out {}", "--out: .* exists"),
        ("--env {} --out fitted.csv", "--out: .* ends in .toml"),
        ("--env {} --plot fitted.doc", "--plot: .* ends in .png"),
        ("--env {} --base policy.pt", "--base: there is no policy.pt"),
        ("--env {} --kp 1,2", "--kp: expected one number or a list of 4"),
        ("--env {} --kp 0", "--kp: it is 0 for .*, which is no wheel"),
        ("--env {} --kd knee=1", "--kd: no joint is named 'knee'"),
        ("--env {}", "log.csv: there is no such file"),
    ],
)
def test_a_mistake_in_the_flags_is_named(cli, robot, flags, message):
    status, _, error = cli("identify", "log.csv", *flags.format(robot, robot).split())
    assert status == 2 and re.search(message, error), error
