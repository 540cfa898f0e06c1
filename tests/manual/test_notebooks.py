import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
import onnx_files
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from manual import tiny

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def standing_policy():
    """Has the published Go1 policy's interface."""
    net = onnx_files.Net()
    hidden = net.Tanh(net.dense("obs", 48, 8))
    action = net.Gemm(hidden, np.zeros((8, 12), np.float32), np.zeros(12, np.float32))
    return net.model({"obs": [1, 48]}, {"continuous_actions": net.Tanh(action)})


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch, request):
    import nbclient  # of the extra `dev`

    if "video=" in path.read_text():
        request.getfixturevalue("working_gl")
    if "MENAGERIE_ROOT" in path.read_text():
        monkeypatch.setenv("MENAGERIE_ROOT", str(request.getfixturevalue("menagerie")))
        onnx_files.save(standing_policy(), tmp_path / "go1_policy.onnx")
    monkeypatch.setenv("NOTEBOOK_BUDGET", "0.005")
    notebook = nbformat.read(path, as_version=4)
    shrink = f"import runpy; runpy.run_path({tiny.__file__!r})['shrink'](setattr)"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(shrink))
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert "<progress" in html
    assert ("<video" in html) == ("video=" in path.read_text())
    text = "".join(output.get("text", "") for output in outputs)
    assert not re.findall("warning:.*", text, re.I)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_no_install_replaces_the_numpy_that_the_kernel_has_loaded(path, monkeypatch):
    """As on Colab, which has NumPy and JAX's plugin for a GPU, and none of the rest."""
    installs = []
    shell = SimpleNamespace(run_line_magic=lambda _, line: installs.append(line.format(**names)))
    names = {"get_ipython": lambda: shell}
    cells = [cell.source for cell in nbformat.read(path, as_version=4).cells]
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", {"numpy", "jax_cuda12_plugin"}.__contains__)
        for cell in filter(lambda cell: "%pip" in cell, cells):
            filled = cell.replace('SOURCE = ""', 'SOURCE = "."')
            exec(TransformerManager().transform_cell(filled), names)
    assert len(installs) >= 2
    assert all(f'"numpy=={np.__version__}"' in line for line in installs), installs


def test_the_arms_notebook_writes_the_example_env():
    notebook = nbformat.read(NOTEBOOKS[0].with_stem("from_demonstrations"), as_version=4)
    (cell,) = [x.source for x in notebook.cells if x.source.startswith("%%writefile")]
    example = (Path(__file__).parents[2] / "envs/panda.py").read_text()
    assert cell.split("\n", 1)[1] + "\n" == example.split('"""\n\n', 1)[1]


def test_the_notebooks_install_alike_and_are_saved_without_output():
    notebooks = [nbformat.read(path, as_version=4) for path in NOTEBOOKS]
    (install,) = {notebook.cells[2].source for notebook in notebooks}
    assert 'SOURCE = ""' in install
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook.cells)
