"""Makes the docs' pictures.

Each of --go1, --g1 and --ant takes a finished run, and gives NAME.gif: the base beside the repaired
policy, as `ppo-freeze eval --video` films them. --methods gives methods.png, from the results of
`methods`.
"""

import argparse
import io
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from benchmarks import ROOT
from benchmarks.methods import METHODS, TASKS
from benchmarks.options import absolute, add_places, use_menagerie
from benchmarks.processes import command
from benchmarks.results import Results
from benchmarks.tables import LABELS, read_rows, select

FILMS = {
    "go1": "the README's repair",
    "g1": "the repair of unitree_rl_gym's G1 for 20 kg",
    "ant": "the main job",
}
MOST_BYTES, PANEL, MILLISECONDS_A_FRAME = 1_500_000, "320x240", 80


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models")
    for name, text in FILMS.items():
        parser.add_argument(f"--{name}", type=absolute, metavar="RUN", help=text)
    parser.add_argument("--methods", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="decides the episode that is filmed")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--out", type=absolute, default=ROOT / "docs", metavar="DIR")


def run(options: argparse.Namespace, results: Results) -> None:
    use_menagerie(options)
    runs = {name: getattr(options, name) for name in FILMS if getattr(options, name)}
    if not runs and not options.methods:
        sys.exit(f"error: name a picture: --{', --'.join(FILMS)} or --methods")
    options.out.mkdir(parents=True, exist_ok=True)
    for name, folder in runs.items():
        size = (options.out / f"{name}.gif").write_bytes(film(folder, options))
        results.add("film", name, {"bytes": size})
    if options.methods:
        plot_methods(options.results).savefig(options.out / "methods.png", dpi=100)


def film(run: Path, options: argparse.Namespace) -> bytes:
    """Returns the command's video as a GIF, with fewer frames and as many colours as fit."""
    import mediapy

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        flags = ["--video", path, "--video-size", PANEL, "--video-seconds", options.seconds]
        command(["eval", run, *flags, "--episodes", 2, "--seed", options.seed], Path(folder, "log"))
        video = mediapy.read_video(path)
    stride = max(round(video.metadata.fps * MILLISECONDS_A_FRAME / 1000), 1)
    frames = [Image.fromarray(frame) for frame in video[::stride]]
    duration = round(1000 * stride / video.metadata.fps)
    for colours in (128, 64, 32, 16):
        palette, file = frames[0].quantize(colours), io.BytesIO()
        first, *rest = (x.quantize(palette=palette, dither=Image.Dither.NONE) for x in frames)
        first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
        if file.tell() < MOST_BYTES:
            return file.getvalue()
    sys.exit(f"error: the GIF has over {MOST_BYTES:,} bytes. Give fewer --seconds")


def plot_methods(folder: Path) -> Figure:
    rows = read_rows(folder, "methods")
    tasks = [task for task in TASKS if select(rows, task)]
    if not tasks:
        sys.exit(f"error: --methods: {folder} has no results of `methods`")
    figure = Figure(figsize=(4.5 * len(tasks), 3.6), layout="constrained")
    lines = {}
    for index, task in enumerate(tasks, 1):
        axes = figure.add_subplot(1, len(tasks), index)
        axes.set(xlabel="millions of env steps", ylabel="return", title=LABELS[task])
        for colour, method in enumerate(METHODS):
            for row in select(rows, task, method):
                steps, returns = zip(*row["curve"], strict=True)
                (line,) = axes.plot([x / 1e6 for x in steps], returns, f"C{colour}", lw=1.2)
                lines[LABELS[method]] = line
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    return figure
