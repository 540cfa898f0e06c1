import numpy as np
import pytest
import walker

from benchmarks import joint_logs


@pytest.fixture(scope="session")
def servos():
    return joint_logs.Servos(walker.NAMES, walker.HOME, walker.KP, walker.KD, 0.005)


@pytest.fixture(scope="session")
def hidden():
    return joint_logs.Hidden(
        damping=np.array([0.1, 0.5, 0.3, 0.05]),
        armature=np.array([0.02, 0.008, 0.015, 0.03]),
        joint_friction=np.array([0.3, 0.05, 0.15, 0.4]),
        latency=0.025,
    )


@pytest.fixture(scope="session")
def robot(tmp_path_factory):
    """The walker's TOML file. Its model is beside it."""
    folder = tmp_path_factory.mktemp("robot")
    walker.write(folder)
    return folder / "walker.toml"


@pytest.fixture(scope="session")
def model(robot, servos, hidden):
    return joint_logs.hidden_model(robot.with_suffix(".xml"), servos, hidden)


@pytest.fixture(scope="session")
def rows(model, servos, hidden):
    return joint_logs.record(model, servos, hidden.latency, seconds=8)
