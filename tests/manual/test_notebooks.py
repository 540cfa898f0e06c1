import re
from pathlib import Path

import nbclient
import nbformat
import onnx_files
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch, request):
    if "--video" in path.read_text():
        request.getfixturevalue("working_gl")
    if "MENAGERIE_ROOT" in path.read_text():
        monkeypatch.setenv("MENAGERIE_ROOT", str(request.getfixturevalue("menagerie")))
        onnx_files.save(onnx_files.playground_policy(48, 12), tmp_path / "go1_policy.onnx")
    monkeypatch.setenv("NOTEBOOK_BUDGET", "0.005")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    text = "".join(output.get("text", "") for output in outputs)
    assert not re.findall("(?:warning|error):.*", text, re.I)  # a failed command stops no cell


def test_the_notebooks_install_alike_and_are_saved_without_output():
    notebooks = [nbformat.read(path, as_version=4) for path in NOTEBOOKS]
    (install,) = {notebook.cells[2].source for notebook in notebooks}
    assert 'SOURCE = ""' in install
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook.cells)
