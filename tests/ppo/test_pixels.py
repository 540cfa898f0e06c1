import jax
import numpy as np

from ppo_freeze.rollout.agent import Inputs
from ppo_freeze.rollout.collect import Batch
from ppo_freeze.rollout.pixels import augment


def test_all_frames_of_a_segment_move_alike_and_segments_differently():
    images = np.zeros((32, 3, 11, 11, 1), np.float32)
    images[:, :, 5, 5] = 1
    obs, last = ({"pixels/eye": x, "state": x} for x in (images, images[:, 0]))
    batch = Batch._make(None for _ in Batch._fields)._replace(
        inputs=Inputs(obs, None, None, {}),
        last=Inputs(last, None, None, {}),
        finite=np.ones(32, bool),
    )
    moved = augment(batch, jax.random.PRNGKey(0))
    frames = np.concatenate(
        [moved.inputs.obs["pixels/eye"], moved.last.obs["pixels/eye"][:, None]], 1
    )
    places = np.argwhere(frames)[:, 2:4].reshape(32, 4, 2)
    assert (places == places[:, :1]).all()
    assert (places.min(), places.max()) == (1, 9)
    assert (moved.inputs.obs["state"] == images).all()
