"""Scoring a policy and its base at several values of one shift, with one compiled program."""

import dataclasses
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked
from ppo_freeze.errors import UsageError
from ppo_freeze.evaluation.playback import Playback, PolicyWeights, Score, score
from ppo_freeze.sim.c_mujoco.simulator import thread_count
from ppo_freeze.sim.shifts.value import Shift, read_shift
from ppo_freeze.store.files import write_whole

MAX_VALUES, _AT_ONCE = 100, 4
Scores = dict[str, dict[float, Score]]  # by policy, and by the shift's value


@dataclasses.dataclass(frozen=True)
class Sweep:
    shift: Shift  # at its largest value, which sizes a delay's queue
    values: tuple[float, ...]

    @classmethod
    def read(cls, text: str) -> "Sweep":
        """Returns what `KIND:TARGETS=A/B/C` says."""
        head, equals, values = text.rpartition("=")
        if not equals or "," in text or values.count("/") >= MAX_VALUES:
            raise UsageError(
                f"`sweep`: expected one shift with up to {MAX_VALUES} values, as in "
                f"strength:FR_calf=1/0.5/0.2, got {kinds.shown(text)}"
            )
        shifts = [checked("sweep", _fixed_shift, f"{head}={x}") for x in values.split("/")]
        amounts = tuple(dict.fromkeys(shift.values[0] for shift in shifts))
        return cls(dataclasses.replace(shifts[0], values=(max(amounts),)), amounts)

    def scores(self, playback: Playback, stochastic: bool, metrics: Sequence[str]) -> Scores:
        """Scores the policy and its base. The last shift of the playback's env must be this one."""
        compared, _ = playback.beside_its_base("sweep")
        evaluator = playback.evaluator()
        if not evaluator.shift.entries:
            raise UsageError(
                "`sweep`: the env's own wrappers batch it, or it needs its model's fields as plain "
                "numbers. Give each value to an `env_shift` of its own"
            )

        def score_at(weights: PolicyWeights, value: float) -> Score:
            bounds = evaluator.shift.bounds()
            bounds[-1] = value
            return score(evaluator, weights, stochastic, metrics, bounds)

        # One batch leaves cores idle. C MuJoCo and Warp have buffers that only one call may use.
        cores = min(thread_count(), _AT_ONCE) if evaluator.engine in ("fused", "xla") else 1
        evaluator.lower(*playback.weights).compile()  # once, for all threads
        jobs = {}
        with ThreadPoolExecutor(cores) as pool:
            for name, weights in compared.items():
                jobs[name] = {value: pool.submit(score_at, weights, value) for value in self.values}
        scores = {}
        for name, by_value in jobs.items():
            scores[name] = {value: job.result() for value, job in by_value.items()}
        return scores

    def plot(self, scores: Scores, path: Path) -> None:
        """Writes a panel for each measure but the length."""
        import pandas as pd  # these two are slow, and a plain evaluation needs neither

        from ppo_freeze.report.plots import draw_sweep

        tables: dict[str, dict[str, pd.DataFrame]] = {}
        for policy, by_value in scores.items():
            for name in by_value[self.values[0]].measures:
                rows = [each.measures[name] for each in by_value.values()]
                tables.setdefault(name, {})[policy] = pd.DataFrame(rows, index=list(by_value))
        del tables["length"]
        image = io.BytesIO()
        draw_sweep(self.shift.name, tables).savefig(image, format=path.suffix[1:].lower(), dpi=130)
        write_whole(path, image.getvalue())


def _fixed_shift(entry: str) -> Shift:
    shift = read_shift(entry)
    if len(shift.values) > 1 or shift.steps:
        raise UsageError(f"expected plain numbers, got {entry!r}")
    return shift
