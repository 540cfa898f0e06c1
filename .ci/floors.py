"""Prints a pin for each lower bound in pyproject.toml, as a constraints file for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if bound := re.match(r"([\w.-]+)>=([\d.]+)", requirement):
            print(f"{bound[1]}=={bound[2]}")
