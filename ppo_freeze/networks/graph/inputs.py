"""Which observations go to which of a graph's inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from ppo_freeze.errors import UsageError, unknown

Shape = tuple[int, ...]


class Port(TypedDict):
    """An input or an output of a file."""

    name: str
    dtype: int  # ONNX's number for it
    batched: bool  # whether the file has a batch axis in front of `shape`
    shape: list[int]  # of one observation or action


class State(TypedDict):
    """A tensor that a file gives at each step, and takes again at the next."""

    input: Port  # never `batched`: its shape is the whole one, with the batch at one
    output: str
    batch_axis: int | None  # which axis of that shape is the batch, if any
    initial: dict[str, Any] | None  # its value at an episode's start, as a literal; None for zeros


class StartFlag(TypedDict):
    """An input by which a recurrent file is told to clear its state."""

    input: Port
    at_start: int  # its value at an episode's first step, 0 or 1. Later it has the other.


def leading_axes(shape: Shape, wanted: Sequence[int], batched: bool) -> Shape | None:
    """Returns the axes in front of an array of shape `wanted`, or None if `shape` doesn't fit.

    A flat array of the same size fits too. An image with its axes in another order does not.
    Only a `batched` array may have leading axes. One that isn't also fits a flat `wanted`.
    """
    size = math.prod(wanted)
    if not batched:
        ours, theirs = ([n for n in each if n != 1] for each in (wanted, shape))
        flat = min(len(ours), len(theirs)) == 1
        return () if ours == theirs or (flat and math.prod(shape) == size) else None
    for form in (tuple(wanted) or (1,), tuple(n for n in wanted if n != 1) or (1,), (size,)):
        if shape[-len(form) :] == form:
            return shape[: -len(form)]
    return None


def joined_shape(ports: Sequence[Port]) -> Shape:
    """Returns the shape of one array for all the inputs. Several lie in it end to end."""
    if len(ports) == 1:
        return tuple(ports[0]["shape"]) or (1,)
    return (sum(math.prod(port["shape"]) for port in ports),)


def shared_axes(shapes: Sequence[Shape], size: int, batched: bool) -> Shape | None:
    """Returns the leading axes of arrays whose other axes hold `size` entries in all, or None."""
    most = min(map(len, shapes)) if batched else 0
    for rank in reversed(range(most + 1)):
        leading = {shape[:rank] for shape in shapes}
        if len(leading) == 1 and sum(math.prod(shape[rank:]) for shape in shapes) == size:
            return leading.pop()
    return None


def are_fed_by(ports: Sequence[Port], shapes: Sequence[Shape], batched: bool) -> bool:
    """Returns whether arrays fit the inputs: one for each, or else all of them end to end."""
    if len(shapes) == 1:
        return leading_axes(shapes[0], joined_shape(ports), batched) is not None
    if len(shapes) != len(ports):
        return shared_axes(shapes, math.prod(joined_shape(ports)), batched) is not None
    pairs = zip(shapes, ports, strict=True)
    return all(leading_axes(shape, port["shape"], batched) is not None for shape, port in pairs)


def matching_keys(
    ports: Sequence[Port], shapes: Mapping[str, Shape], chosen: Sequence[str] | None, batched: bool
) -> list[str]:
    """Returns a key of `shapes` for each input, or keys that hold them all end to end."""

    def fitting(wanted: Sequence[int]) -> list[str]:
        return [k for k, x in shapes.items() if leading_axes(x, wanted, batched) is not None]

    joined, each = fitting(joined_shape(ports)), [fitting(port["shape"]) for port in ports]
    takes = ", ".join(f"{port['name']} {tuple(port['shape'])}" for port in ports)
    has = ", ".join(f"{key} {shape}" for key, shape in shapes.items())
    if chosen:
        for key in set(chosen) - shapes.keys():
            raise UsageError(unknown("observation", key, shapes))
        if not are_fed_by(ports, [shapes[key] for key in chosen], batched):
            raise UsageError(
                f"the policy reads {takes} from {'+'.join(chosen)}, but is given {has}"
            )
        return list(chosen)
    names = [port["name"] for port in ports]
    options = [[name] if name in keys else keys for name, keys in zip(names, each, strict=True)]
    for _ in ports:  # a key that one input must have is no option for the others
        taken = [keys[0] for keys in options if len(keys) == 1]
        options = [[k for k in keys if len(keys) == 1 or k not in taken] for keys in options]
    if not all(options) or len({key for keys in options for key in keys}) < len(ports):
        options = [joined]
    if not all(options):
        message = f"the policy takes {takes}, but the observations are {has}"
        if len(shapes) > len(ports):
            message += ".\n  If it reads several end to end, give `assume` policy_obs_key=KEY+KEY"
        raise UsageError(message)
    keys = ["state" if "state" in keys else keys[0] for keys in options]
    clear = all(len(each) == 1 or "state" in each for each in options)
    if not clear or len(set(keys)) < len(keys):
        raise UsageError(
            f"the policy takes {takes}, which the observations fit in several ways: {has}.\n"
            f"  Choose with `assume` policy_obs_key={'+'.join(['KEY'] * len(keys))}"
        )
    return keys
