"""The check's record as a table and a sentence, for the terminal and for the page."""

from collections.abc import Mapping
from typing import Any

from ppo_freeze.console import Console, interval_of, with_error

HEADER = "", "", "base", "tuned", ""
_ENGINES = {"mujoco": "C MuJoCo", "fused": "a native kernel", "xla": "XLA", "warp": "Warp"}


def figure(row: Mapping[str, Any], policy: str) -> str:
    """Returns the row's value for `base` or `tuned`: a count, or a mean and its standard error."""
    if not row["is_share"]:
        return with_error(row[policy], row[f"{policy}_error"])
    count = f"{round(row[policy] * row['episodes'])} of {row['episodes']}"
    if row["measure"] != "success":
        return count
    low, high = interval_of(row[policy], row["episodes"])
    return f"{count} ({low:.0%} to {high:.0%})"


def table_rows(check: Mapping[str, Any]) -> list[list[str]]:
    """Returns the cells under `HEADER`. A condition is named in its first row."""
    cells, condition = [], None
    for row in check["rows"]:
        name = "" if row["condition"] == condition else row["condition"]
        result = row["result"] if row["result"] in ("better", "worse") else ""
        cells.append([name, row["measure"], figure(row, "base"), figure(row, "tuned"), result])
        condition = row["condition"]
    return cells


def verdict_line(check: Mapping[str, Any]) -> str:
    return f"{check['verdict']}. {check['reason']}"


def setting_line(check: Mapping[str, Any]) -> str:
    line = f"against {check['base']}, on {_ENGINES[check['physics']]}; mean ± standard error"
    has_success = any(row["measure"] == "success" for row in check["rows"])
    return f"{line}, and success with its 95% interval" if has_success else line


def show_check(console: Console, check: Mapping[str, Any]) -> None:
    console.table(HEADER, table_rows(check), numbers=None)
    console.facts({"checked": setting_line(check), "verdict": verdict_line(check)})
