"""When `export` imports the Python files that a run names."""

from pathlib import Path

NETWORK = """
from pathlib import Path

import ppo_freeze

Path("imported").touch()


def make(*arguments, **keywords):
    return ppo_freeze.make_recurrent_networks(*arguments, **keywords, memory_size=4)
"""


def test_export_imports_no_file_when_the_checkpoint_describes_the_network(cli, point, tmp_path):
    (tmp_path / "mine.py").write_text(NETWORK)
    untrained = "--num-timesteps=0", "--run-evals=false", "--out=run"
    assert cli("train", "--env", point, "--network=mine.py:make", *untrained)[0] == 0
    for file in tmp_path.rglob("mine.py"):  # under a new name, since a module is imported once
        file.with_name("theirs.py").write_text(NETWORK)
    config = tmp_path / "run/config.toml"
    config.write_text(config.read_text().replace("mine.py", "theirs.py"))
    Path("imported").unlink()
    assert cli("export", "run")[0] == 0
    assert not Path("imported").exists()
