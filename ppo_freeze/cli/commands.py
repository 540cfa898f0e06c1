"""The commands: the function that each calls, and what its help says."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ppo_freeze.config.commands import COMMAND_GROUPS
from ppo_freeze.config.options import Option, Options, options_of
from ppo_freeze.config.settings import Settings
from ppo_freeze.resolve.recipe import Situation, lay_recipes, read_recipes


@dataclasses.dataclass(frozen=True)
class Command:
    """One command.

    Attributes:
        function: the name of the public function that it calls.
        shows_itself: whether that prints as it goes, so that nothing is left to print.
        usual: the flags that `--help` shows, in groups, if there are too many to show them all.
        argument: the option that is typed with no flag, if the command has it.
    """

    function: str
    description: str
    examples: str = ""
    shows_itself: bool = False
    usual: Mapping[str, str] | None = None
    argument: str = "run"

    @property
    def groups(self) -> list[type[Options]]:
        return COMMAND_GROUPS[self.function]

    @property
    def options(self) -> dict[str, Option]:
        return options_of(self.groups)

    def defaults(self) -> dict[str, Any]:
        """Returns what the help shows as each option's default."""
        defaults = {name: option.default for name, option in self.options.items()}
        if self.function == "finetune":
            defaults |= lay_recipes(read_recipes(), Situation(), Settings())
            defaults["out"] = "runs/ENV-DATE-TIME-ID"
        return defaults


_TRAIN = """\
Trains a policy with PPO, or fine-tunes one.

What you leave out comes from a recipe for the env and the job, which replaces some of the defaults
below: --dry-run shows each value, and where it came from. Numbers may be typed as 2M or 50k, and
`none` unsets an option.
"""
_TRAIN_EXAMPLES = """\
Examples:
  repair the bundled ant, which has one leg at 20% strength
    ppo-freeze train --freeze Encoder_0,BCModel_0
  repair your policy for a changed robot, with a residual on the frozen base
    ppo-freeze train --env Go1JoystickFlatTerrain --base go1_policy.onnx \\
      --env-shift strength:FR_calf=0.2 --freeze Encoder_0,BCModel_0 --out runs/go1
  fine-tune all of a policy's weights, with caution
    ppo-freeze train --env robot.toml --init-from policy.pt
  train from scratch, and go on for longer
    ppo-freeze train --env hopper --out runs/hopper
    ppo-freeze train --resume runs/hopper --num-timesteps 10M
"""
_USUAL = {
    "The env": "env env_shift env_args physics",
    "The policy to start from": "base init_from freeze lora teacher assume",
    "Training": "num_timesteps num_envs learning_rate optimizer seed num_seeds",
    "The run": "out resume config dry_run",
}
_EVAL = """\
Scores a saved policy, in its own env or another, and can film it beside its base.

With --sweep, it scores the policy and its base at each value of a shift, on the same starts.
"""
_CHECK = """\
Says whether a policy is safe to swap in for the one that its run started from, or for --against.

Both run from the same starts: with the shift, without it, and under disturbances.
The verdict is better, mixed, same or worse. For worse, it exits with 1.
"""
_BC = """\
Clones demonstrations into a base policy: Encoder_0 and BCModel_0.

No env is needed. Given one, it checks the sizes and reports the clone's return.
"""
_REPORT = """\
Plots and compares runs, in one HTML file that works offline.

Runs that differ only in their seed are drawn as a mean with a band.
"""
_EXPORT = """\
Writes a saved policy as one file, in TorchScript, ONNX or JAX's own format.

Raw observations go in and deterministic actions come out.
A policy that came from TorchScript or ONNX replaces that file in the script that ran it.
Memory is in buffers in TorchScript. Otherwise it is an input and an output, and starts as zeros.
The file is written only if it gives the policy's own actions, and its check didn't say `worse`.
"""
_IDENTIFY = """\
Fits a robot's damping, armature, joint friction and latency to a log of its joints.

Record the log with the base fixed and the feet in the air. The result is a config file for `train`,
whose shifts are the ranges that the log allows.
"""
_IDENTIFY_EXAMPLES = """\
Example:
  ppo-freeze identify log.csv --env robot.toml --kp 20 --kd 1.5 --base policy.pt --out fitted.toml
  ppo-freeze train --config fitted.toml
"""

COMMANDS = {
    "train": Command("finetune", _TRAIN, _TRAIN_EXAMPLES, shows_itself=True, usual=_USUAL),
    "eval": Command("evaluate_policy", _EVAL),
    "check": Command("check_policy", _CHECK),
    "inspect": Command(
        "inspect_policy",
        "Shows what a run, a checkpoint or an imported file holds, or a deploy config as TOML.",
    ),
    "identify": Command("identify_robot", _IDENTIFY, _IDENTIFY_EXAMPLES, argument="log"),
    "collect": Command(
        "collect_demos", "Records a saved policy's episodes as demonstrations, for `bc`."
    ),
    "bc": Command("clone_policy", _BC, shows_itself=True),
    "report": Command("report_runs", _REPORT),
    "export": Command("export_policy", _EXPORT),
}
