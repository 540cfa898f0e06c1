"""How far repairs of rl_sar's `himloco` are from it, on observations that training never had.

python benchmarks/himloco.py himloco.pt runs/trust/himloco-*.onnx
"""

import sys

import numpy as np
from judge import HIMLOCO, controllers


def strange_observations() -> dict[str, np.ndarray]:
    """Returns three changes to what a robot sees that stands at home, told to walk at 0.5 m/s."""
    standing = np.zeros((HIMLOCO.history, 45), np.float32)
    standing[:, 0], standing[:, 8] = 1, -1
    zeros, spike, upside_down = standing.copy(), standing.copy(), standing.copy()
    zeros[1:] = 0
    spike[0, 21] = 100  # a joint's velocity, at rl_sar's clip
    upside_down[:, 8] = 1
    return {"a history of zeros": zeros, "a spike": spike, "upside down": upside_down}


if __name__ == "__main__":
    base, *repairs = (controllers(path, 1) for path in sys.argv[1:])
    for name, frames in strange_observations().items():
        obs = frames.reshape(1, -1)
        differences = "; ".join(f"{np.abs(act(obs) - base(obs)).max():.3f}" for act in repairs)
        print(f"{name}: the largest difference from the base is {differences}")
