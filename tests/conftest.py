import gc
import os
import socket
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings

# Set before JAX loads, and inherited by workers and subprocesses. Tests compile far more than they
# compute, so XLA doesn't optimize, and all share one cache, which is new for each test run.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
if version("jaxlib").startswith("0.10."):  # the older emitters compile in half the time
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
if "TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["TEST_CACHE"] = _cache.name
os.environ["XDG_CACHE_HOME"] = os.environ["TEST_CACHE"]
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ["TEST_CACHE"]
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ["JAX_TRACEBACK_FILTERING"] = "off"  # which is slow, for each error that a test expects
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # only profilers and dumps read those
gc.set_threshold(500_000)  # tracing makes many objects and few cycles

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session", autouse=True)
def _quick_start():
    """A run's own curve is left blank, and robots have fewer starts. See `at_full_size`."""
    import quick_jax
    from matplotlib.figure import Figure

    from ppo_freeze.report import curves
    from ppo_freeze.sim.legged import starts

    with pytest.MonkeyPatch.context() as patch:
        quick_jax.install(patch)
        real = [(curves, "draw", curves.draw), (starts, "_POSES", starts._POSES)]
        patch.setattr(curves, "draw", lambda plot: Figure((0.1, 0.1)))
        patch.setattr(starts, "_POSES", 128)
        gc.freeze()  # what was imported is never garbage
        yield real
    gc.freeze()  # or pytest would search all of it, several times


@pytest.fixture
def at_full_size(_quick_start, monkeypatch):
    for real in _quick_start:
        monkeypatch.setattr(*real)


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def samples():
    return ROOT / "tests/data/brax"


@pytest.fixture(scope="session")
def point():
    """The toy env, as `--env` takes it."""
    return f"{ROOT}/tests/toy.py:Point"


@pytest.fixture(scope="session")
def menagerie(tmp_path_factory):
    """A folder for MENAGERIE_ROOT. The Go1's meshes, which are only drawn, are boxes.

    In the Panda's place is a plain arm with the parts that Playground names.
    """
    import trimesh

    folder = tmp_path_factory.mktemp("menagerie")
    (folder / "unitree_go1/assets").mkdir(parents=True)
    for name in ("trunk", "hip", "thigh", "thigh_mirror", "calf"):
        trimesh.creation.box([0.05] * 3).export(folder / f"unitree_go1/assets/{name}.stl")
    (folder / "franka_emika_panda/assets").mkdir(parents=True)
    (folder / "franka_emika_panda/mjx_panda.xml").write_text(_seven_jointed_arm())
    return folder


def _seven_jointed_arm():
    part = '<body name="{0}" pos="{1}"><geom name="{0}_pad" size=".02"/><joint name="{2}" {3}/>'
    fingers = [
        part.format(f"{side}_finger", f"0 {y} .05", f"finger_joint{n}", 'type="slide"') + "</body>"
        for n, side, y in [(1, "left", -0.04), (2, "right", 0.04)]
    ]
    links = [part.format(n, "0 0 .1", f"joint{n}", 'axis="0 1 0"') for n in range(1, 8)]
    joints = [*(f"joint{n}" for n in range(1, 8)), "finger_joint1"]
    return f"""<mujoco>
      <default><joint damping="5" armature=".1"/><geom contype="0" conaffinity="0"/></default>
      <worldbody>
        {"".join(links)}<geom name="hand_capsule" size=".03"/><site name="gripper"/>
        {"".join(fingers)}{"</body>" * 7}
      </worldbody>
      <actuator>
        {"".join(f'<position joint="{x}" kp="100" ctrlrange="-3 3"/>' for x in joints)}
      </actuator>
    </mujoco>"""


@pytest.fixture(scope="session")
def working_gl():
    from ppo_freeze.errors import UsageError
    from ppo_freeze.evaluation import video

    try:
        video.check_encoder(".mp4")
        return video.working_gl()
    except UsageError as error:
        pytest.skip(f"can't render here: {error}")


@pytest.fixture
def hosts():
    """Starts Python with these arguments as two processes of one cluster, on this machine."""
    started = []

    def start(*arguments):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        command = [sys.executable, *map(str, arguments)]
        command += ["--coordinator", address, "--num-processes", "2", "--process-id"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.extend(subprocess.Popen([*command, str(n)], **pipes) for n in range(2))
        return started[-2:]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. Gives its status, stdout and stderr."""
    from ppo_freeze.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        status = main([str(each) for each in arguments])
        return status, *capsys.readouterr()

    return run
