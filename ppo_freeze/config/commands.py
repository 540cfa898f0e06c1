"""The options of each command, beside those of training.

This file imports nothing slow, because `--help` reads it.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ppo_freeze.config import kinds, references, train
from ppo_freeze.config.kinds import integer, real, switch, text
from ppo_freeze.config.options import Options, option, same_as
from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.config.train import MAX_ENVS, OPTIONS, Function, Task
from ppo_freeze.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Presets(Options):
    """Many options at once"""

    task: str | None = option(None, text, "a bundled damaged robot and its base: ant or humanoid")
    config: str | None = option(None, text, "a TOML file, such as a run's; flags win over it")
    dry_run: bool = option(
        False, switch, "show each option's value and where it came from, and train nothing"
    )


@dataclasses.dataclass(frozen=True)
class Cluster(Options):
    """Several hosts: start the same command on each"""

    distributed: bool = option(False, switch, "find the other processes through SLURM or MPI")
    coordinator: str | None = option(None, text, "or name them: HOST:PORT of process 0")
    num_processes: int | None = option(None, integer(), "with `coordinator`: how many there are")
    process_id: int | None = option(None, integer(0), "with `coordinator`: this one, from 0")

    def __post_init__(self) -> None:
        super().__post_init__()
        named = [self.coordinator, self.num_processes, self.process_id]
        if not self.distributed and 0 < named.count(None) < len(named):
            raise UsageError("`coordinator`, `num_processes` and `process_id` go together")
        if self.num_processes and (self.process_id or 0) >= self.num_processes:
            raise UsageError(
                f"`process_id`: expected 0 to {self.num_processes - 1}, got {self.process_id}"
            )
        if self.coordinator and not self.coordinator.rpartition(":")[2].isdecimal():
            raise UsageError(f"`coordinator`: expected HOST:PORT, got {self.coordinator!r}")


@dataclasses.dataclass(frozen=True)
class Saved(Options):
    """The policy"""

    run: PolicySource = option(
        "",
        PolicySource.of,
        "a run folder, a checkpoint, a file from ONNX, PyTorch or Brax, a deploy config, or a "
        "bundled name",
    )
    best: bool = option(False, switch, "take the run's best checkpoint, not its latest")
    assume: dict[str, Any] | None = same_as(OPTIONS["assume"])
    execute_steps: int | None = same_as(OPTIONS["execute_steps"])


@dataclasses.dataclass(frozen=True)
class Inspecting(Options):
    """A deploy config, which is shown as a robot's TOML file"""

    env_args: dict[str, Any] | None = same_as(
        OPTIONS["env_args"], help="keys to add to it, such as model=scene.xml"
    )


@dataclasses.dataclass(frozen=True)
class OwnCode(Options):
    """Your own code in the policy. What isn't given is as it was in the run"""

    network_factory: Function | None = same_as(
        OPTIONS["network_factory"], help="the policy's, if it is your own"
    )
    base: PolicySource | None = same_as(OPTIONS["base"], help="the policy's, if it is a function")


@dataclasses.dataclass(frozen=True)
class Rollouts(Options):
    """The episodes. What isn't given, here and for the env, is as it was in the run"""

    episodes: int = option(128, integer(1, MAX_ENVS), "how many, side by side")
    seed: int = same_as(OPTIONS["seed"], help="decides the starts")
    episode_length: int = same_as(OPTIONS["episode_length"], default=1000)
    action_repeat: int = same_as(OPTIONS["action_repeat"])
    physics: str = same_as(OPTIONS["physics"])
    randomization_fn: Function | None = same_as(OPTIONS["randomization_fn"])
    wrap_env_fn: Function | None = same_as(OPTIONS["wrap_env_fn"])


@dataclasses.dataclass(frozen=True)
class Scoring(Options):
    """The score"""

    stochastic: bool = option(False, switch, "sample actions, as in training")
    metrics: tuple[str, ...] = option(
        (), kinds.listed(text), "the env's to show; by default of error, tracking or success"
    )
    sweep: str | None = option(None, text, "a shift's values: strength:FR_calf=1/0.5/0.2")
    plot: str | None = option(
        None, text, "a new .png, .svg or .pdf for the sweep; by default in the run folder"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plot and not self.sweep:
            raise UsageError("`plot` needs `sweep`")


@dataclasses.dataclass(frozen=True)
class CheckRollouts(Rollouts):
    """The episodes. What isn't given, here and for the env, is as it was in the run"""

    episodes: int = option(32, integer(2, MAX_ENVS), "in a batch; a condition has 1 to 3 batches")
    physics: str = same_as(OPTIONS["physics"], help="by default C MuJoCo, for an MJX env")


@dataclasses.dataclass(frozen=True)
class Checking(Options):
    """The comparison"""

    against: PolicySource | None = option(
        None, references.policy, "the policy to compare with; by default the run's base"
    )
    against_assume: dict[str, Any] | None = same_as(
        OPTIONS["assume"], help="`assume`, for that one"
    )
    scene: tuple[str, ...] = option(
        (), kinds.repeated, "an MJCF file of the robot on other ground, as one more condition"
    )
    json: bool = option(False, switch, "print the result as JSON")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.against_assume and not self.against:
            raise UsageError("`against_assume` needs `against`")


def _video_size(value: Any) -> str:
    sides = text(value).lower().split("x")
    # H.264, as players take it, has no odd sizes.
    if len(sides) != 2 or not all(x.isdecimal() and int(x) in range(64, 4097, 2) for x in sides):
        raise UsageError(f"expected WIDTHxHEIGHT, each even and from 64 to 4096, got {value!r}")
    return "x".join(sides)


@dataclasses.dataclass(frozen=True)
class Filming(Options):
    """The video: one episode of the policy, beside the one that its run started from"""

    video: str | None = option(None, text, "a new .mp4 or .gif, or .html for Brax's viewer")
    video_seconds: float = option(5.0, real(0, 3600, above=True), "its length at most")
    video_size: str = option("400x300", _video_size, "WIDTHxHEIGHT of each panel, in pixels")


@dataclasses.dataclass(frozen=True)
class Recording(Options):
    """The demonstrations"""

    out: str = option("demos.npz", text, "a new npz file")
    noise: float | None = option(
        None, real(), "added to the actions taken, not those recorded; else 0.1 in a clone's units"
    )


@dataclasses.dataclass(frozen=True)
class Cloning(Options):
    """Cloning"""

    demos: str | None = option(
        None, text, "an npz, HDF5 or CSV file, a folder of episodes, or a LeRobot dataset"
    )
    out: str | None = option(None, text, "a new folder for the clone")
    obs_key: str = option(
        "state", kinds.text_list, "which of several observations it reads; a,b joins two"
    )
    sample_weights: str = option(
        "auto", text, "the array or column that weights the steps, or none; auto finds `weights`"
    )
    mask: str = option(
        "auto", text, "robomimic's filter key of the demos to use, or none; auto: train and valid"
    )
    chunk: int = option(1, integer(1, 1000), "plan this many actions at once")
    execute_steps: int | None = same_as(OPTIONS["execute_steps"])
    encoder_sizes: tuple[int, ...] = option(
        (128, 128), kinds.listed(integer(1, 2**16)), "the layers of Encoder_0"
    )
    activation: str = option("swish", text, "swish, relu, tanh, elu, ...")
    init_from: PolicySource | None = option(
        None, references.policy, "a base or an MLP to start from, with its shape"
    )
    freeze: tuple[str, ...] = option((), kinds.module_names(), "modules that don't train, by name")
    optimizer: Any = option(
        None, references.optimizer, "an optax name or file.py:function; else Adam"
    )
    learning_rate: float = option(3e-3, real(above=True), "at first; it decays along a cosine")
    max_grad_norm: float | None = option(None, real(above=True), "clip the gradient to this norm")
    batch_size: int = option(256, integer(), "steps in a minibatch")
    epochs: int = option(50, integer(1, 1e6), "passes over the data, at most")
    validation_fraction: float | None = option(
        None, real(0, 0.9), "of the episodes; 0 turns it off; else the file's mask, or a tenth"
    )
    patience: int = option(10, integer(), "stop after this many epochs that validate worse")
    seed: int = option(0, integer(0, 2**32 - 1), "decides the split, the start and the order")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("demos", "out"):
            if not getattr(self, name):
                raise UsageError(f"`{name}` is needed, as in: bc --demos demos.npz --out runs/base")


@dataclasses.dataclass(frozen=True)
class Exporting(Options):
    """The export"""

    out: str = option(
        "policy.onnx", text, "a new file: .onnx, .pt for TorchScript, or .jaxexport for any module"
    )
    tolerance: float = option(
        1e-5,
        real(above=True),
        "how far its actions may be from the policy's; relative, for actions larger than 1",
    )
    input_names: tuple[str, ...] = option(
        (), kinds.listed(text), "other names for the ONNX inputs, in order"
    )
    output_names: tuple[str, ...] = option(
        (), kinds.listed(text), "other names for its outputs, in order"
    )
    any_batch: bool = option(
        False, switch, "take any batch size, though the imported file fixed one"
    )
    force: bool = option(False, switch, "export a policy though its check says that it is worse")


@dataclasses.dataclass(frozen=True)
class Reporting(Options):
    """The report"""

    run: tuple[str, ...] = option((), kinds.repeated, "run folders of train or bc, finished or not")
    out: str = option("report.html", text, "a new HTML file, or a report to replace")


Gains = float | tuple[float, ...] | dict[str, float]


def _gains(number: kinds.Kind) -> kinds.Kind:
    """Returns a reader of one number, a list of them, or a table of them by joint."""

    def convert(value: Any) -> Gains:
        if isinstance(value, Mapping) or (isinstance(value, str) and "=" in value):
            return kinds.table(number)(value)
        if isinstance(value, str):
            value = value.strip("[]") if "," in value else number(value)
        return kinds.listed(number)(value) if isinstance(value, Iterable) else number(value)

    return convert


@dataclasses.dataclass(frozen=True)
class Logged(Options):
    """The log, and how it was recorded"""

    log: str = option("", text, "a CSV or npz file with time, position.JOINT and target.JOINT")
    kp: Gains | None = option(
        None,
        _gains(real(0, 1e6)),
        "if not the robot's: one number, a list in the policy's order, or JOINTS=X,...",
    )
    kd: Gains | None = option(None, _gains(real(0, 1e6)), "if not the robot's, in the same forms")
    joints: tuple[str, ...] = option(
        (),
        kinds.listed(text),
        "names or globs in the log's order, if it only numbers its joints; - skips a motor",
    )
    upside_down: bool = option(False, switch, "the robot lay on its back")


@dataclasses.dataclass(frozen=True)
class Identifying(Options):
    """The robot, and the config to write"""

    env: str | None = same_as(OPTIONS["env"], help="the robot's file, as `train` takes it")
    env_args: dict[str, Any] | None = same_as(
        OPTIONS["env_args"], help="NAME=VALUE,... in place of that file's keys, as model=scene.xml"
    )
    base: str | None = option(None, references.path, "the policy that the config is to repair")
    out: str = option("fitted.toml", text, "a new .toml file")
    plot: str | None = option(
        None, text, "a new .png, .svg or .pdf; by default a .png beside `out`"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not references.names_robot(self.env):
            got = f", got {kinds.shown(self.env)}" if self.env else ""
            raise UsageError(f"`env`: expected a legged robot's file, such as robot.toml{got}")


# The groups of each command, by the name of its function.
COMMAND_GROUPS: dict[str, list[type[Options]]] = {
    "finetune": [*train.GROUPS, Presets, Cluster],
    "evaluate_policy": [Saved, OwnCode, Task, Rollouts, Scoring, Filming],
    "check_policy": [Saved, Checking, OwnCode, Task, CheckRollouts],
    "inspect_policy": [Saved, Inspecting],
    "identify_robot": [Logged, Identifying],
    "collect_demos": [Saved, OwnCode, Task, Rollouts, Recording],
    "clone_policy": [Cloning, Task],
    "report_runs": [Reporting],
    "export_policy": [Saved, OwnCode, Exporting],
}
