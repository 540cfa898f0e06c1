"""Reading a YAML file as plain data. A tag never makes an object, so the file runs no code."""

from pathlib import Path
from typing import Any

import yaml

from ppo_freeze.config.toml_file import MAX_DEPTH, small_file
from ppo_freeze.errors import UsageError

_MOST_VALUES, _MOST_TEXT = 100_000, 10_000_000  # with each alias spelt out


class _Loader(yaml.SafeLoader):
    """Reads what stands behind a tag that it doesn't know as if it had no tag."""

    def untagged(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return node.value


_Loader.add_constructor(None, _Loader.untagged)  # type: ignore[arg-type]


def read_yaml(path: Path, option: str) -> dict[str, Any]:
    """Returns the file's mapping. `option` is for messages."""
    try:
        return _mapping(path)
    except (
        OSError,
        ArithmeticError,
        ValueError,
        LookupError,
        AttributeError,
        RecursionError,
        yaml.YAMLError,
    ) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise UsageError(f"`{option}`: cannot read {path} as YAML: {cause:.300}") from None


def _mapping(path: Path) -> dict[str, Any]:
    loader = _Loader(small_file(path))
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("expected keys with their values")
    _check(root)
    mapping = loader.construct_document(root)
    repr(mapping)  # raises for a number with too many digits to show in a message
    return dict(mapping)


def _check(root: yaml.Node) -> None:
    """Refuses aliases that blow up, and a repeated key, of which parsers keep different values."""
    waiting, count, text = [(root, 0)], 0, 0
    while waiting:
        node, depth = waiting.pop()
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise ValueError(f"the key in line {key.start_mark.line + 1} is not a word")
                if key.value in seen:
                    raise ValueError(f"the key {key.value!r} is there twice")
                seen.add(key.value)
                children.append(value)
                text += len(key.value)
        if isinstance(node, yaml.ScalarNode):
            text += len(node.value)
        if text > _MOST_TEXT:
            raise ValueError(f"its aliases spell out over {_MOST_TEXT:,} characters")
        count += len(children)
        if count > _MOST_VALUES or depth > MAX_DEPTH:
            raise ValueError(
                f"it has over {_MOST_VALUES:,} values, or is nested over {MAX_DEPTH} deep"
            )
        waiting += [(child, depth + 1) for child in children]
