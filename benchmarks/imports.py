"""Each PyTorch policy in a folder, once imported, against torch's own actions over 100 steps.

    python benchmarks/imports.py FOLDER

Observations are standard normal, and each side carries its own state. TorchScript runs as it was
saved. An rsl_rl checkpoint is loaded into torch's layers, with ELU. Exits with 1 past 1e-4.
"""

import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

from ppo_freeze.importers.formats import Preview, format_of
from ppo_freeze.store.policy import read_policy

STEPS, TOLERANCE = 100, 1e-4


def scripted(path: Path) -> Callable[[Any], Any]:
    module = torch.jit.load(path, map_location="cpu").eval()
    if hasattr(module, "reset_memory"):
        module.reset_memory()
    return module


def rebuilt(path: Path) -> Callable[[Any], Any]:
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

    def act(x: Any) -> Any:
        nonlocal state
        if statistics:
            x = (x - statistics["_mean"]) / (statistics["_std"] + 0.01)
        if memory:
            x, state = memory(x, state)
        return mlp(x)

    return act


def compare(path: Path, theirs: Callable[[Any], Any]) -> float:
    began = time.perf_counter()
    saved = read_policy(path, "path")
    seconds, graph = time.perf_counter() - began, saved.description.graph
    step, state, port = jax.jit(graph.step), graph.initial_state(), graph.inputs[0]
    rows = np.random.default_rng(1).standard_normal((STEPS, graph.observation_size), np.float32)
    gaps, sizes = [], []
    for row in rows:
        with torch.no_grad():
            obs = torch.tensor(row).reshape([1] * port["batched"] + port["shape"])
            expected = theirs(obs).numpy().ravel()
        action, state = step(saved.weights.policy, row, state)
        gaps.append(np.abs(action - expected).max())
        sizes.append(np.abs(expected).max())
    print(
        f"{path.name}: {graph.observation_size} in, {graph.action_size} out, "
        f"{sum(x.size for x in state.values())} of state; largest action {max(sizes):.1f}, "
        f"largest difference {np.max(gaps):.1e}; imported in {seconds:.1f} s"
    )
    return float(np.max(gaps))


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    jax.config.update("jax_default_matmul_precision", "highest")
    loaders = {"TorchScript": scripted, "rsl_rl's checkpoint": rebuilt}
    gaps = []
    for path in sorted(Path(sys.argv[1]).iterdir()):
        found = format_of(Preview.of(path))
        if found and found.name in loaders:
            gaps.append(compare(path, loaders[found.name](path)))
    if not gaps:
        sys.exit(f"{sys.argv[1]} holds no PyTorch file")
    return int(not np.max(gaps) <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
