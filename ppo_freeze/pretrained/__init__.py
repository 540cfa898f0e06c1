"""The bundled base policies, a folder each. docs/fine-tuning.md says how they were made."""

from pathlib import Path

BUNDLED = {file.parent.name: file.parent for file in Path(__file__).parent.glob("*/policy.json")}
