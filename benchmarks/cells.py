"""What each table of docs/performance.md shows of its benchmark's rows."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.results import Row

Cells = Iterator[list[str]]  # the header, and then the rows
# Tables list their cases in this order.
LABELS = {
    "main_job": "the main job",
    "go1": "Go1",
    "go1_rough": "Go1 on rough ground",
    "g1": "G1",
    "ant": "ant",
    "ant_wide": "ant, with Brax's networks",
    "ant_spring": "ant, on `spring`",
    "ant_generalized": "ant, on `generalized`",
    "humanoid": "humanoid",
    "cartpole": "CartpoleBalance",
    "cheetah": "CheetahRun",
    "himloco": "Go2, rl_sar's `himloco`",
    "robot_lab": "Go2, rl_sar's `robot_lab`",
    "gym_g1": "G1, unitree_rl_gym",
    "gym_h1": "H1, unitree_rl_gym",
    "lab_g1": "G1, unitree_rl_lab",
    "checkpoint": "a checkpoint of rsl_rl",
    "panda": "Panda",
    "leap": "LEAP hand",
    "iit_go2": "that project's Go2",
    "unitree_go2": "unitree_mujoco's Go2",
    "blind_mlp": "a pendulum with no velocities, MLP",
    "blind_lstm": "a pendulum with no velocities, LSTM",
    "residual": "residual",
    "lora": "LoRA",
    "full": "full fine-tuning",
    "scratch": "from scratch",
    "ant, plain": "the main job on XLA's physics",
    "ant, kernel": "on the CUDA kernel",
    "ant, eight": "on the kernel and eight devices",
}
JOBS = {"go1": "the Go1's repair", "g1": "the G1's repair", "ant": "the ant's main job"}
REPAIRS = {
    "go1_calf": "Go1, a calf at 20%",
    "go1_thigh": "Go1, a thigh at 10%",
    "himloco": "Go2 with `himloco`, 7 kg",
    "robot_lab": "Go2 with `robot_lab`, 40 ms of delay",
    "robot_lab_logged": "the same, with 32 ms and 0.6 N m of friction that only its log tells",
    "h1": "H1, 40 ms of delay",
    "g1_payload": "G1, 20 kg",
    "g1_gains": "G1, half of `kp`",
}
ARMS = {
    "pick": "Panda",
    "pick_chunked": "Panda, chunks of 8",
    "pick_shaped": "Panda, shaped reward alone",
    "peg": "Peg, sparse reward",
}


def select(rows: list[Row], part: str, case: str | None = None) -> list[Row]:
    return [row for row in rows if row["part"] == part and case in (None, row["case"])]


def _cases(rows: list[Row], labels: dict[str, str] = LABELS) -> dict[str, str]:
    """Returns the label of each case that has a row."""
    found = {row["case"] for row in rows}
    known = {case: label for case, label in labels.items() if case in found}
    return known | {case: case for case in sorted(found - known.keys())}


def _in_order(rows: list[Row], labels: dict[str, str] = LABELS) -> Iterator[tuple[str, Row]]:
    for case, label in _cases(rows, labels).items():
        for row in sorted(rows, key=lambda row: row["part"]):
            if row["case"] == case:
                yield label, row


def _cell(value: Any, form: str) -> str:
    return "" if value is None else form.format(value)


def _seeds(rows: list[Row], key: str, form: str, scale: float = 1) -> str:
    return "; ".join(form.format(scale * row[key]) for row in rows if row.get(key) is not None)


def _change(before: str, after: str) -> str:
    return f"{before} → {after}" if before and after else before or after


def _jobs(rows: list[Row]) -> Cells:
    forms = {
        "first_iteration": "{:.0f} s",
        "seconds": "{:.0f} s",
        "gb": "{:.1f} GB",
        "env_steps": "{:,}",
    }
    yield ["Command", "Caches", "First iteration", "In all", "Memory", "Env steps"]
    for label, row in _in_order(rows, JOBS):
        cells = [_cell(row["ours"].get(key), form) for key, form in forms.items()]
        yield [label, row["part"], *cells]


def _start(rows: list[Row]) -> Cells:
    stages = {
        "loading": "Imports and set-up",
        "tracing": "Tracing the kernels",
        "building": "Building and checking them",
        "trainer": "Compiling the trainer",
    }
    yield ["Command", "Caches", *stages.values()]
    for label, row in _in_order(rows, JOBS):
        seconds = row["ours"]["stages"]
        yield [label, row["part"], *(_cell(seconds.get(name), "{:.0f} s") for name in stages)]


def _trainers(rows: list[Row]) -> Cells:
    others = {
        "alone": "C MuJoCo's physics alone",
        "brax": "Brax's PPO",
        "rejax": "rejax",
    }
    yield ["Steps a second", "Our trainer", *others.values()]
    for label, row in _in_order(rows):
        cells = [label, f"{row['ours']['steps_per_second']:,.0f}"]
        for name in others:
            rate = row.get(name, {}).get("steps_per_second")
            cells.append(f"{rate:,.0f} ({row['ratios'][name]:.1f}x)" if rate else "")
        yield cells


def _profile(rows: list[Row]) -> Cells:
    yield ["µs a step", "Env", "Acting", "Learning", "All", "Learning's matrix products at best"]
    keys = "env", "acting", "learning", "whole", "products"
    for label, row in _in_order(rows):
        yield [label, *(f"{row[key]:.1f}" for key in keys)]


def _steps(rows: list[Row]) -> Cells:
    engines = {
        "fused": "`fused`",
        "mujoco": "`mujoco`",
        "xla": "`xla`",
        "alone": "C MuJoCo's physics alone",
    }
    yield ["Steps a second", *engines.values()]
    for label, row in _in_order(rows):
        cells = [label]
        for name in engines:
            failed = name in row.get("failed", {})
            cells.append("failed" if failed else _cell(row.get(name), "{:,.0f}"))
        yield cells


def _agreement(rows: list[Row]) -> Cells:
    yield ["Gap in metres", "Median", "99th percentile", "Largest", "XLA's largest from itself", ""]
    for label, row in _in_order(rows):
        gaps = [_cell(row.get(key), "{:.0e}") for key in ("median", "p99", "worst", "own_worst")]
        yield [label, *gaps, row.get("failed") or ""]


def _repairs(rows: list[Row]) -> Cells:
    columns = {
        "Shifted: error": ("shifted error", "{:.3f}", 1),
        "falls": ("shifted falls", "{}", 1),
        "Healthy: error": ("error", "{:.3f}", 1),
        "roughness": ("roughness", "{:.3f}", 1),
        "drift, cm": ("drift", "{:.1f}", 100),
        "falls when pushed": ("felled", "{}", 1),
    }
    yield ["Repair", *columns, "Misses"]
    for case, label in _cases(rows, REPAIRS).items():
        base, tuned = select(rows, "base", case), select(rows, "repaired", case)
        cells = [_change(_seeds(base, *x), _seeds(tuned, *x)) for x in columns.values()]
        misses = sorted({miss for row in tuned for miss in row["misses"]})
        yield [label, *cells, ", ".join(misses)]


def _arms(rows: list[Row]) -> Cells:
    parts = {
        "clone": "The clone",
        "residual": "With a residual",
        "full": "Full fine-tuning",
        "scratch": "From scratch",
    }
    yield ["Success, %", *parts.values(), "The residual's lowest evaluation"]
    for case, label in _cases(rows, ARMS).items():
        cells = [_seeds(select(rows, part, case), "judged", "{:.1f}", 100) for part in parts]
        later = [x for row in select(rows, "residual", case) for x in row["evaluations"][1:]]
        yield [label, *cells, f"{100 * min(later):.0f}" if later else ""]


def _folders(rows: list[Row]) -> Cells:
    parts = {
        "env on mujoco": "In our env",
        "env on fused": "On its kernel",
        "env on xla": "On XLA",
        "loop": "In a plain loop",
    }
    yield ["Error, m/s", *parts.values(), "Falls"]
    for case, label in _cases(rows).items():
        errors = [_seeds(select(rows, part, case), "error", "{:.3f}") for part in parts]
        yield [label, *errors, str(sum(row["falls"] for row in rows if row["case"] == case))]


def _simulated_logs(rows: list[Row]) -> Cells:
    yield ["Simulated", "Logs", "Largest error of the latency", "True values inside their ranges"]
    for case, label in _cases(rows).items():
        logs = select(rows, "simulated", case)
        latency = 1e3 * max(row["latency_error"] for row in logs)
        inside, values = (sum(row[key] for row in logs) for key in ("inside", "values"))
        yield [label, str(len(logs)), f"{latency:.1f} ms", f"{inside} of {values}"]


def _real_log(rows: list[Row]) -> Cells:
    yield ["Model", "Held-out error before", "After"]
    for label, row in _in_order(rows):
        yield [label, *(f"{1e3 * row[key]:.1f} mrad" for key in ("error_before", "error_after"))]


def _files(rows: list[Row]) -> Cells:
    yield ["Policy", "Largest action", "Imported", "Exported as TorchScript", "As ONNX"]
    for label, row in _in_order(rows):
        gaps = [f"{row[key]:.1e}" if row[key] else "0" for key in ("imported", "pt", "onnx")]
        yield [label, f"{row['largest_action']:.1f}", *gaps]


def _returns(rows: list[Row], key: str) -> str:
    """Returns those of the seeds, with a decimal if they are small."""
    small = all(abs(row.get(key) or 0) < 100 for row in rows)
    return _seeds(rows, key, "{:.1f}" if small else "{:,.0f}")


def _mean(rows: list[Row], key: str) -> list[Row]:
    """Returns one row with the mean over the seeds, or none if they lack the figure."""
    values = [row[key] for row in rows if row.get(key) is not None]
    return [{key: statistics.mean(values)}] if values else []


def _learning(rows: list[Row]) -> Cells:
    yield ["Job", "Steps", "Return", "Brax's trainer", "On the healthy robot", "Velocity error"]
    for case, label in _cases(rows).items():
        ours, changes = select(rows, "ours", case), []
        for key in ("return", "unshifted_return"):
            before = _returns(_mean(ours, f"initial_{key}"), f"initial_{key}")
            changes.append(_change(before, _returns(ours, f"final_{key}")))
        steps = _seeds(_mean(ours, "env_steps"), "env_steps", "{:.1f}M", 1e-6)
        peer = _returns(select(rows, "brax", case), "final_return")
        yield [label, steps, changes[0], peer, changes[1], _seeds(ours, "final_error", "{:.3f}")]


def _methods(rows: list[Row]) -> Cells:
    yield ["Method", "Rate", "Return half way", "At the end", "On the healthy robot"]
    rows = [row | {"start": row["curve"][0][1], "half": row["curve"][1][1]} for row in rows]
    with_base = [row for row in rows if row["case"] != "scratch"]
    keys = "start", "start", "initial_unshifted_return"
    yield ["the base", "", *(_returns(_mean(with_base, key), key) for key in keys)]
    for method, label in _cases(rows).items():
        keys = "half", "final_return", "final_unshifted_return"
        own = select(rows, "trained", method) + select(rows, "second", method)
        for rate in dict.fromkeys(row["rate"] for row in own):
            runs = [row for row in own if row["rate"] == rate]
            yield [label, f"{rate:.0e}", *(_returns(runs, key) for key in keys)]


def _gpu(rows: list[Row]) -> Cells:
    yield ["Part", "Result"]
    for row in rows:
        said = []
        for name, value in row.items():
            if name not in ("part", "case", "seed", "measured_on"):
                said.append(f"{name.replace('_', ' ')} {value}".replace("|", "\\|"))
        yield [row["case"], ", ".join(said)]


def _gpu_compile(rows: list[Row]) -> Cells:
    yield [
        "Compiled for an H100",
        "Waits an iteration, in the update",
        "Outside it",
        "Arrays not donated",
    ]
    for label, row in _in_order(rows):
        counts = row["waits_in_update"], row["waits_outside"], len(row["not_donated"])
        yield [label, *map(str, counts)]


# For each table: its benchmark, a pattern for the parts that it shows, and what makes its cells.
TABLES: dict[str, tuple[str, str, Callable[[list[Row]], Cells]]] = {
    "commands": ("speed", "cold|warm", _jobs),
    "start": ("speed", "cold|warm", _start),
    "trainer": ("speed", "trainer", _trainers),
    "peers": ("speed", "brax", _trainers),
    "profile": ("speed", "profile", _profile),
    "engines": ("physics", "step", _steps),
    "agreement": ("physics", "agreement", _agreement),
    "repairs": ("repairs", ".*", _repairs),
    "arms": ("arms", ".*", _arms),
    "folders": ("folders", ".*", _folders),
    "simulated-logs": ("identify", "simulated", _simulated_logs),
    "real-log": ("identify", "real", _real_log),
    "files": ("files", ".*", _files),
    "learning": ("learning", ".*", _learning),
    "methods": ("methods", "trained|second", _methods),
    "gpu": ("gpu", ".*", _gpu),
    "gpu-compile": ("gpu-compile", ".*", _gpu_compile),
}
