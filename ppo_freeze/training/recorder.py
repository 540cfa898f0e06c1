"""Writing one seed's config, metrics, checkpoints and summary, wherever they go."""

import contextlib
from collections.abc import Mapping
from typing import Any

from ppo_freeze.config.run import Config
from ppo_freeze.params.tree import PPONetworkParams
from ppo_freeze.store.boards import Board, TensorBoard, WeightsAndBiases
from ppo_freeze.store.brax_folder import BraxFolder
from ppo_freeze.store.policy import SavedPolicy
from ppo_freeze.store.resume import ResumeState
from ppo_freeze.store.run_folder import RunFolder


class Recorder:
    """Writes what it is given. Only the host that `leads` writes, and it may have no `folder`."""

    def __init__(self, config: Config, folder: RunFolder | None, leads: bool) -> None:
        self.folder = folder
        self._config = config
        self._leads = leads
        brax_path = config.output.save_checkpoint_path if leads else None
        self._brax_folder = BraxFolder(brax_path) if brax_path else None
        self._boards: list[Board] = []
        self._earlier_summary: dict[str, Any] = {}  # of a run that had ended already

    def open(self, stack: contextlib.ExitStack, saved_step: int, *, finished: bool) -> None:
        """Starts writing, after `saved_step`. A folder that is resumed must be locked already."""
        folder, output = self.folder, self._config.output
        settings = self._config.saved_values() | {"num_seeds": 1}
        if output.wandb and self._leads:  # first, since a login may be missing
            several = self._config.sizes.num_seeds > 1
            group = None
            if folder:
                group = str(folder.path.parent if several else folder.path)
            self._boards.append(WeightsAndBiases(output.wandb, group, settings))
            stack.callback(self._boards[-1].close)
        if not folder:
            return
        if output.resume:
            self._earlier_summary = folder.rewind(saved_step, finished=finished)
        else:
            stack.enter_context(folder)
        folder.write_config(settings)
        if output.tensorboard:
            self._boards.append(TensorBoard(folder.path / "tensorboard", saved_step))
            stack.callback(self._boards[-1].close)

    def keep_teacher(self, teacher: SavedPolicy | None) -> None:
        if self.folder and teacher:
            self.folder.write_teacher(teacher)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.folder:
            self.folder.log({"env_steps": step, **metrics})
        for board in self._boards:
            board.log(step, metrics)

    def log_weights(self, step: int, params: PPONetworkParams) -> None:
        for board in self._boards:
            board.log_weights(step, params)

    def save(self, step: int, policy: SavedPolicy, state: ResumeState) -> None:
        if self.folder:
            self.folder.save(step, policy, state)

    def save_for_brax(self, step: int, policy: SavedPolicy) -> None:
        if self._brax_folder:
            self._brax_folder.save(step, policy)

    def wait(self) -> None:
        """Returns once the last checkpoint is on the disk."""
        if self.folder:
            self.folder.wait()

    def write_summary(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Returns what it wrote. A run that had ended already keeps how far its weights moved."""
        summary = summary | {"moved": self._earlier_summary.get("moved", summary["moved"])}
        if self.folder:
            self.folder.write_summary(summary)
        return summary


def write_curve(folder: RunFolder) -> None:
    from ppo_freeze.report import curves  # slow, so not imported before the first update

    curves.write_curve(folder.path)
