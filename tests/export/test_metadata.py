"""What an export says of its policy, beside what the imported file said."""

import onnx
from onnx_files import playground_policy, save, session

from ppo_freeze.export.controller import Controller
from ppo_freeze.onnx.from_jax.model import OnnxExport
from ppo_freeze.policies import networks_of
from ppo_freeze.store.policy import read_policy


def test_an_export_replaces_an_earlier_exports_metadata_and_keeps_the_files(tmp_path):
    model = playground_policy()
    earlier = {"joint_names": "hip,knee", "ppo_freeze.bound": "1", "ppo_freeze.outdated": "1"}
    onnx.helper.set_model_props(model, earlier)
    saved = read_policy(save(model, tmp_path / "p.onnx"), "path")
    networks, variables = networks_of(saved, None)
    controller = Controller(networks, saved.weights.normalizer, variables, (4,))
    stated = {"ppo_freeze.bound": "2"}

    def metadata_with(base):
        data = OnnxExport(controller, base, metadata=stated).serialize()
        return session(data).get_modelmeta().custom_metadata_map

    assert metadata_with(None) == stated
    assert metadata_with(saved.description.graph) == {"joint_names": "hip,knee"} | stated
