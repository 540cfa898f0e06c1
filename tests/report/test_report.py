import html
import json
import re
import shutil

import matplotlib
import numpy as np
import pytest
import tomli_w
from PIL import Image

from ppo_freeze.errors import UsageWarning
from ppo_freeze.report import page
from ppo_freeze.report.curves import learning_curve, sections, write_curve
from ppo_freeze.report.runs import grouped, read_run

RETURN = "eval/episode_reward"


def write(folder, rows, summary=None, **config):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "config.toml").write_text(tomli_w.dumps({"seed": 0, "base": "none", **config}))
    if summary:
        (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def returns(*values):
    return [{"env_steps": 100 * i, RETURN: value} for i, value in enumerate(values)]


def groups(*folders):
    return grouped([read_run(folder) for folder in folders])


def plots(*folders):
    """The lines of each plot, by its section and title."""
    return {
        (section.title, plot.title): {line.label: line.data for line in plot.lines}
        for section in sections(groups(*folders))
        for plot in section.plots
    }


def curves(*folders):
    return plots(*folders)["Learning curves", "Evaluation return"]


@pytest.fixture
def old(root, tmp_path):
    return shutil.copytree(root / "tests/data/format_1", tmp_path / "old")


def test_a_report_on_an_old_run_has_its_plots_and_table_and_needs_no_other_file(cli, old):
    assert cli("report", old) == (0, "report.html: 1 run\n", "")
    page = (old.parent / "report.html").read_text()
    for title in ("Evaluation return", "Value loss", "KL from the policy before the update"):
        assert re.search(f"<text[^>]*>{title}</text>", page)
    assert "learning_rate 0.01, discounting 0.5" in page
    assert re.search(r"policy/hidden_0\D+80\D+trained\D+0\.403", page)  # 4 x 16 weights, 16 biases
    assert not re.search(r'<script|<link|src=|href="[^#]|url\([^#]', page)


def test_seeds_become_a_mean_and_a_band_and_other_runs_stay_apart(tmp_path):
    first = write(tmp_path / "a", returns(0, 10, 20))
    short = write(tmp_path / "b", returns(2, 30), seed=1)
    other = write(tmp_path / "c", returns(5), seed=2, discounting=0.5)
    lines = curves(first, other, short)
    assert list(lines) == ["a, b (2 seeds)", "c"]
    assert lines["a, b (2 seeds)"].to_dict("list") == {
        "mean": [1, 20, 20],
        "low": [0, 10, 20],
        "high": [2, 30, 20],
    }
    assert page.differences(groups(first, other)).rows == [["discounting", "none", "0.5"]]


def test_seeds_that_log_at_other_steps_are_compared_at_the_same_ones(tmp_path):
    (group,) = groups(
        write(tmp_path / "a", returns(0, None, None, 30)),
        write(tmp_path / "b", returns(0, 0, None, 0), seed=1),
    )
    assert group.band(RETURN)["mean"].to_dict() == {0: 0, 100: 5, 300: 15}


def test_runs_with_the_same_seed_and_name_are_told_apart(tmp_path):
    folders = [write(tmp_path / name / "run", returns(1)) for name in "xy"]
    assert list(curves(*folders)) == ["x/run", "y/run"]


@pytest.mark.parametrize(
    ("config", "level"),
    [
        ({"base": "ant"}, 7),
        ({"init_from": ["x"]}, 7),
        ({"python_objects": ["restore_params"]}, 7),
        ({"init_from": []}, None),
    ],
)
def test_only_a_run_from_pretrained_weights_has_a_base_line(tmp_path, config, level):
    run = write(tmp_path / "a", returns(6, 9), {"initial_return": 7}, **config)
    assert curves(run).get("a: base") == level


def test_an_unfinished_run_is_read_from_its_checkpoint_and_its_whole_lines(old, recwarn):
    (old / "summary.json").unlink()
    config = old / "config.toml"
    config.write_text(config.read_text().replace("init_from = []", 'init_from = ["x"]'))
    with (old / "metrics.jsonl").open("a") as file:
        file.write('{"env_steps": 384, "eval/epis')
    lines = curves(old)
    assert list(lines["old"].index) == [0, 256]
    assert lines["old: base"] == pytest.approx(-2.2842, abs=1e-4)
    assert "256 steps, unfinished" in page.overview(groups(old)).rows[0]
    assert page.freezing(*groups(old)).rows[0] == ("policy/hidden_0", "80", "trained", "\u2013")
    assert not recwarn.list


def test_a_damaged_line_is_left_out_with_a_warning(tmp_path):
    run = write(tmp_path / "a", [*returns(1), "?", {"env_steps": 5, RETURN: 2}])
    with pytest.warns(UsageWarning, match="the first is line 2"):
        assert curves(run)["a"]["mean"].to_dict() == {0: 1, 5: 2}


def test_the_freeze_table_tells_frozen_from_partly_frozen_and_late(old):
    summary = json.loads((old / "summary.json").read_text())
    summary["frozen"] = ["policy/hidden_0", "policy/hidden_1/bias"]
    summary["moved"]["policy/hidden_0"] = 0
    (old / "summary.json").write_text(json.dumps(summary))
    metrics = old / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace("grad_norm/value/hidden_1", "other", 1))
    assert page.freezing(*groups(old)).rows == [
        ("policy/hidden_0", "80", "frozen", "0"),
        ("policy/hidden_1", "68", "partly frozen, 64 trained", "0.357"),
        ("value/hidden_0", "80", "trained", "0.446"),
        ("value/hidden_1", "17", "trained from step 256", "0.194"),
    ]


def test_each_key_is_plotted_where_it_has_values(tmp_path):
    keys = "residual_size", "base_action_size", "pretrained_kl", "updates_taken", "discounting"
    rows = [{"env_steps": i, **{f"training/{key}": i / 10 for key in keys}} for i in (1, 2, 3)]
    rows[1] |= {"training/pretrained_kl": None, "training/v_loss": None}
    rows[2] |= {"training/sparsity/policy/late": 0.5}
    found = plots(write(tmp_path / "a", rows))
    steps = {
        (section, label): list(band.index)
        for (section, _), lines in found.items()
        for label, band in lines.items()
    }
    assert steps == {
        ("Residual", "a: residual"): [1, 2, 3],
        ("Residual", "a: base's action"): [1, 2, 3],
        ("KL and updates", "a"): [1, 2, 3],
        ("Scheduled values", "a"): [1, 2, 3],
        ("Sparsity", "policy/late"): [3],
    }
    assert list(found["KL and updates", "KL from the pretrained policy"]["a"].index) == [1, 3]


def test_cloning_is_plotted_by_epoch_beside_ppo(tmp_path):
    rows = [{"epoch": i, "loss": 1 / i, "grad_norm/Encoder_0": i} for i in (1, 2)]
    clone = write(tmp_path / "clone", rows, demos="x.npz")
    found = plots(clone, write(tmp_path / "a", returns(1)))
    losses = found["Losses", "Cloning: mean squared error"]
    assert losses["clone: training"]["mean"].to_dict() == {1: 1, 2: 0.5}
    assert list(found["Gradient norms, before clipping", "clone"]) == ["Encoder_0"]
    assert learning_curve(*groups(clone)).clock == "epoch"


def test_names_stay_plain_text_in_the_page_and_in_plots(cli, tmp_path):
    name = "_a $x^$ <b>&\u65e5"
    run = write(tmp_path / name, [{"env_steps": 1, RETURN: 1, "training/grad_norm/_$m$": 1}])
    assert cli("report", run)[::2] == (0, "")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    texts = [html.unescape(text) for text in re.findall(r"<text[^>]*>([^<]*)</text>", page)]
    assert texts.count(name) == 2  # in one plot's legend, and as the other's title
    assert "_$m$" in texts
    assert "<b>" not in page


def test_a_long_run_makes_a_small_page_with_the_same_trend(cli, tmp_path):
    noise = np.random.default_rng(0).normal(0, 100, 100_000)
    run = write(tmp_path / "a", returns(*(np.arange(100_000) + noise)))
    band = curves(run)["a"]
    np.testing.assert_allclose(band["mean"], band.index / 100, atol=30)
    assert cli("report", run)[0] == 0
    assert (tmp_path / "report.html").stat().st_size < 50_000


def test_a_report_replaces_a_report_and_nothing_else(cli, tmp_path):
    for name in "ab":
        write(tmp_path / name, [])
    assert cli("report", "a", "./a", "--out", "new/r.html")[1] == "new/r.html: 1 run\n"
    assert cli("report", "a", "--out", "new/r.html", "b")[1] == "new/r.html: 2 runs\n"
    (tmp_path / "report.html").write_text("mine")
    status, _, error = cli("report", "a")
    assert (status, (tmp_path / "report.html").read_text()) == (2, "mine")
    assert "--out: report.html exists and is no report" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: RUN"),
        ("old olde", "there is no folder 'olde'. Did you mean 'old'?"),
        (".", "has no metrics.jsonl. For the runs in it, give *"),
        ("old/summary.json", "it is a file. It lies in the run"),
        ("old --out r.png", "--out: expected a name that ends in .html"),
        ("old --out old/summary.json/r.html", "summary.json is no folder"),
    ],
)
def test_a_wrong_path_exits_2_and_writes_nothing(cli, old, arguments, message):
    status, output, error = cli("report", *arguments.split())
    assert (status, output, list(old.parent.iterdir())) == (2, "", [old])
    assert message in error


def test_the_curve_shows_the_returns_and_leaves_matplotlib_alone(tmp_path, at_full_size):
    def blue_rows(run):
        write_curve(run)
        pixels = np.asarray(Image.open(run / "curve.png").convert("RGB"))
        blue = (pixels == (31, 119, 180)).all(axis=2)[:450]  # above the legend
        return blue.argmax(axis=0)[blue.any(axis=0)]

    settings = matplotlib.rcParams.copy()
    rising = blue_rows(write(tmp_path / "$up^$", returns(0, 1, 2)))
    assert rising[0] > rising[-1] + 300
    assert not len(blue_rows(write(tmp_path / "empty", [{"env_steps": 0}])))
    assert matplotlib.rcParams.copy() == settings


def test_a_fitted_shift_of_many_lines_is_shown_in_short(tmp_path):
    shift = ",\n".join(["latency=0.03", *(f"damping:joint_{n}=0.1..0.2" for n in range(12))])
    fitted = write(tmp_path / "fitted", returns(0, 1), env="go2.yaml", env_shift=shift)
    plain = write(tmp_path / "plain", returns(0, 1), env="go2.yaml", env_shift="none")
    shown = [row[1] for row in page.overview(groups(fitted, plain)).rows]
    assert shown == ["go2.yaml, latency=0.03,damping (12 entries)", "go2.yaml"]
    assert "\ufffd" not in page.page([read_run(fitted), read_run(plain)])
