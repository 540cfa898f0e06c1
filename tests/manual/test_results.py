"""The benchmarks' files of results, the clock that fills them, and the tables made from them."""

import json
import math
import re
from pathlib import Path

import pytest

from benchmarks import methods, processes, results, tables

TICKING = """
import itertools, json, pathlib, sys, time
run = pathlib.Path(sys.argv[-1])
run.mkdir()
with (run / "metrics.jsonl").open("w", buffering=1) as file:
    for count in itertools.count():
        print(json.dumps({"env_steps": count}), file=file)
        if count == int(sys.argv[1]):
            sys.exit("no such env")
        time.sleep(0.01)
"""


def test_the_pages_tables_are_those_of_the_results():
    page = tables.PAGE.read_text()
    assert re.findall(r"<!-- table: (\S+) -->", page) == list(tables.TABLES)
    assert page == tables.filled(page, results.FOLDER), "run `python -m benchmarks tables`"


def test_a_run_replaces_its_own_rows_and_keeps_the_rest_with_their_options(tmp_path):
    path = tmp_path / "arms.json"
    first = results.Results(path, {"seeds": [0, 1], "out": Path("/somewhere")})
    for seed in (0, 1):
        first.add("scratch", "peg", {"judged": 0.25}, seed)
    results.Results(path, {"seeds": [0]}).add("scratch", "peg", {"judged": 0.5}, 0)
    runs = json.loads(path.read_text())
    assert [run["options"] for run in runs] == [{"seeds": [0, 1]}, {"seeds": [0]}]
    page = tables.filled("<!-- table: arms -->\nstale\n<!-- end -->", tmp_path)
    assert "| Peg, sparse reward | 50.0; 25.0 |" in page
    assert "stale" not in page


def test_a_process_is_its_checkouts_and_works_only_in_its_turn(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(processes, "SECONDS_A_TURN", 0.05)
    (tmp_path / "ppo_freeze.py").write_text(TICKING)
    checkout = processes.Checkout("other", tmp_path, tmp_path)
    with processes.Process(checkout, ["ppo_freeze", "-1"]) as process:
        process.warm_up()
        steps, seconds = process.take_turn()
        with pytest.raises(processes.ProcessError, match="took over"):
            before = len(process.rows)
            process.wait_for(lambda: len(process.rows) > before + 10, minutes=0.005)
    assert steps > 0
    assert seconds >= 0.05
    assert process.gb > 0
    with pytest.raises(processes.ProcessError, match="status 1"):
        processes.Process(checkout, ["ppo_freeze", "1"]).finish()
    assert "no such env" in capsys.readouterr().err


@pytest.mark.parametrize(("best", "tried"), [(3e-4, 4), (1e-5, 6), (3e-2, 7)])
def test_the_search_goes_on_until_it_has_passed_the_best_rate(best, tried):
    scores = methods.search(lambda rate: -abs(math.log(rate / best)))
    assert max(scores, key=scores.get) == best
    assert len(scores) == tried
