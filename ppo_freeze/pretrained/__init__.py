"""The bundled base policies, a folder each. docs/architecture.md says how they were made."""

from pathlib import Path

BUNDLED = {file.parent.name: file.parent for file in Path(__file__).parent.glob("*/policy.json")}


def bundled(name: str, folder: Path = Path()) -> Path | None:
    """Returns the policy of that name, unless `folder` holds the user's own.

    `ant` is always the bundled one, and `./ant` the user's: programs count on that.
    """
    return BUNDLED.get(name) if name == "ant" or not (folder / name).exists() else None
