"""Choosing leaves by name, and naming a choice of leaves."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from ppo_freeze.errors import UsageError, suggestion
from ppo_freeze.params.tree import Leaf, Tree, by_module, leaves_of, weights_of

_ROOTS = ("policy", "value")


def components(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", "params")]


def find(name: str, leaf: Leaf) -> slice | None:
    """Returns where in the leaf's path the name matches, in whole components, if anywhere."""
    parts = components(name)
    if not parts:
        return None
    # `value` means the critic, though Brax also calls the policy's noise `std_param/value`.
    anchored = parts[0] in _ROOTS and leaf.path[0] in _ROOTS
    for start in range(1 if anchored else len(leaf.path)):
        window = leaf.path[start : start + len(parts)]
        if len(window) == len(parts) and all(map(fnmatchcase, window, parts)):
            return slice(start, start + len(parts))
    return None


def select(tree: Tree, names: Iterable[str], option: str) -> frozenset[str]:
    """Returns the leaves that `names` select. A name that selects no weight is an error."""
    leaves = leaves_of(tree)
    selected = set()
    for name in names:
        found = [leaf for leaf in leaves if leaf.name == name or find(name, leaf)]
        if not any(leaf.is_weight for leaf in found):
            raise UsageError(f"`{option}`: {no_such_module(name, tree)}")
        selected |= {leaf.name for leaf in found}
    return frozenset(selected)


def no_such_module(name: str, tree: Tree) -> str:
    paths = [leaf.path for leaf in weights_of(tree)]
    size = max(len(components(name)), 1)
    near = set()
    for path in paths:
        near |= {"/".join(path[i : i + size]) for i in range(len(path))}
    return f"no module is named {name!r}.{suggestion(name, sorted(near))}\n{outline(tree)}"


def outline(tree: Tree) -> str:
    """Returns the tree's top-level modules, a line for each network."""
    networks: dict[str, list[str]] = {}
    for module in by_module(weights_of(tree)):
        network, _, name = module.rpartition("/")
        networks.setdefault(f"{network or 'modules'}:", []).append(name)
    return "\n".join(f"  {network:<7} {', '.join(names)}" for network, names in networks.items())


def covering_paths(leaves: Iterable[Leaf], names: Collection[str]) -> list[str]:
    """Returns the fewest paths, each a module or deeper, that cover just the named leaves."""
    leaves = list(leaves)
    has_others = set()  # the paths with a leaf beneath them that isn't named
    for leaf in leaves:
        if leaf.name not in names:
            has_others |= {leaf.path[:depth] for depth in range(len(leaf.path))}
    paths = []
    for leaf in leaves:
        if leaf.name not in names:
            continue
        depth = leaf.module_depth
        while depth < len(leaf.path) and leaf.path[:depth] in has_others:
            depth += 1
        paths.append("/".join(leaf.path[:depth]))
    return list(dict.fromkeys(paths))
