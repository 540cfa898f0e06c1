"""Published PyTorch policies, once imported and once exported, against torch's own actions.

All take the same 200 standard normal observations, one at a time as deploy scripts give them, and
carry their own state. A row fails if the import is off by over 1e-4, the TorchScript export by over
1e-5, or the ONNX export differs from that by over 1e-5 of the largest action.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

import ppo_freeze
from benchmarks.judge import controllers
from benchmarks.options import absolute, add_choice, add_places
from benchmarks.results import Results, Row
from benchmarks.robots import FOLDERS
from ppo_freeze.store.policy import read_policy

Act = Callable[[np.ndarray], np.ndarray]
STEPS, IMPORT_TOLERANCE, EXPORT_TOLERANCE = 200, 1e-4, 1e-5


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "stacks")
    add_choice(parser, "--cases", [x for x in FOLDERS if FOLDERS[x].policy.endswith(".pt")])
    parser.add_argument("--checkpoint", type=absolute, help="one of rsl_rl's, with ELUs")


def run(options: argparse.Namespace, results: Results) -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    for name in options.cases:
        path = FOLDERS[name].policy_path(options)
        results.add("gaps", name, compare(path, controllers(str(path), 1)))
    if options.checkpoint:
        results.add("gaps", "checkpoint", compare(options.checkpoint, rebuilt(options.checkpoint)))


def rebuilt(path: Path) -> Act:
    """Returns the actor of an rsl_rl checkpoint, in torch's own layers."""
    saved = torch.load(path, map_location="cpu", weights_only=True)
    tensors = saved.get("actor_state_dict") or saved["model_state_dict"]

    def part(prefix: str) -> dict[str, Any]:
        return {re.sub(prefix, "", key): x for key, x in tensors.items() if re.match(prefix, key)}

    layers, weights = [], part(r"(actor|mlp)\.")
    for weight in (x for key, x in weights.items() if key.endswith("weight")):
        layers += [torch.nn.Linear(*weight.shape[::-1]), torch.nn.ELU()]
    mlp = torch.nn.Sequential(*layers[:-1])
    mlp.load_state_dict(weights)
    statistics = saved.get("obs_norm_state_dict") or part(r"(actor_)?obs_normalizer\.")
    memory, state = None, None
    if weights := part(r"(memory_a|rnn)\.rnn\."):
        gates, size = weights["weight_hh_l0"].shape
        kind = torch.nn.LSTM if gates == 4 * size else torch.nn.GRU
        memory = kind(weights["weight_ih_l0"].shape[1], size, len(weights) // 4)
        memory.load_state_dict(weights)

    def act(obs: np.ndarray) -> np.ndarray:
        nonlocal state
        x = torch.from_numpy(obs)
        if statistics:
            x = (x - statistics["_mean"]) / (statistics["_std"] + 0.01)
        if memory:
            x, state = memory(x, state)
        return mlp(x).detach().numpy()

    return act


def compare(path: Path, original: Act) -> Row:
    graph = read_policy(path, "path").description.graph
    assert graph
    size = graph.observation_size
    observations = np.random.default_rng(1).standard_normal((STEPS, 1, size), np.float32)
    policy = ppo_freeze.load_policy(path)
    memory = policy.initial_state((1,))

    def imported(obs: np.ndarray) -> np.ndarray:
        nonlocal memory
        action, memory = policy.step(obs, memory)
        return np.asarray(action)

    def episode(act: Act) -> np.ndarray:
        return np.array([act(obs) for obs in observations])

    expected, actions = episode(original), {"imported": episode(imported)}
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("pt", "onnx"):
            exported = ppo_freeze.export_policy(path, f"{folder}/policy.{suffix}").path
            actions[suffix] = episode(controllers(str(exported), 1))
    row: Row = {name: float(np.abs(x - expected).max()) for name, x in actions.items()}
    row["largest_action"] = largest = float(np.abs(expected).max())
    between_exports = np.abs(actions["pt"] - actions["onnx"]).max() / max(largest, 1)
    exports_agree = row["pt"] <= EXPORT_TOLERANCE and between_exports <= EXPORT_TOLERANCE
    if exports_agree and row["imported"] <= IMPORT_TOLERANCE:
        return row
    return row | {"failed": "a gap is too large"}
