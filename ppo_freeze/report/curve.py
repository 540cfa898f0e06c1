"""The learning curve that a run leaves in its folder."""

import io
import warnings
from pathlib import Path

from ppo_freeze.report.groups import grouped
from ppo_freeze.report.plots import draw
from ppo_freeze.report.runs import EVALUATION, TRAINING, read_run
from ppo_freeze.report.sections import learning_curve
from ppo_freeze.store.config_file import seed_folders
from ppo_freeze.store.files import write_whole
from ppo_freeze.store.run_folder import CURVE, UNSHIFTED


def write_curve(run: Path) -> None:
    """Writes `curve.png` into a run folder: its returns, or for cloning its losses."""
    keys = [EVALUATION, UNSHIFTED, TRAINING, "loss", "validation_loss"]
    group, *_ = grouped([read_run(each, keys) for each in seed_folders(run) or [run]])
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        draw(learning_curve(group)).savefig(image, format="png", dpi=130)
    write_whole(run / CURVE, image.getvalue())
