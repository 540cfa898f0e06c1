"""A run's start with the adapters that `lora` asks for."""

import dataclasses

import jax

from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError
from ppo_freeze.networks import lora
from ppo_freeze.optim.step import GradientStep
from ppo_freeze.params.select import covering_paths, select
from ppo_freeze.params.tree import weights_of
from ppo_freeze.training.start import Start

_APART = 3  # from the keys that training and evaluation take of a seed


def adapted(start: Start, config: Config) -> Start:
    """Returns the start that training sees. What is saved and evaluated has the adapters merged."""
    options, weights = config.networks, weights_of(start.params)
    if not options.lora:
        return start
    dense = {leaf.name for leaf in weights if lora.is_dense(leaf)}
    for name in options.lora:
        if dense.isdisjoint(select(start.params, [name], "lora")):
            raise UsageError(f"`lora`: {name} has no dense layer")
    chosen = select(start.params, options.lora, "lora") & {leaf.name for leaf in weights}
    for option in ("freeze", "unfreeze"):
        if both := chosen & select(start.params, getattr(options, option) or (), option):
            raise UsageError(
                f"{', '.join(covering_paths(weights, both))} is in both `{option}` and `lora`. "
                f"Take it out of `{option}`: `lora` already keeps its own weights frozen"
            )
    kernels = chosen & dense
    # Where only a kernel is named, its layer's bias stays too.
    layers = {name.rpartition("/kernel")[0] for name in kernels}
    chosen |= {leaf.name for leaf in weights if leaf.name.rpartition("/bias")[0] in layers - {""}}

    def renamed(name: str) -> str:
        return f"{name}/{lora.PRETRAINED}" if name in kernels else name

    key = jax.random.fold_in(jax.random.PRNGKey(config.sizes.seed), _APART)
    return dataclasses.replace(
        start,
        networks=lora.merging(start.networks),
        params=lora.with_adapters(start.params, kernels, options.lora_rank, key),
        origins={renamed(name): origin for name, origin in start.origins.items()},
        behind_adapters=frozenset(map(renamed, chosen)),
        widened=frozenset(f"{x}/{lora.FACTORS[0]}" if x in kernels else x for x in start.widened),
    )


def check_adapters(start: Start, step: GradientStep) -> None:
    """Refuses an optimizer whose labels freeze an adapter along with its module."""
    weights = weights_of(start.params)
    idle = {x.name for x in weights if x.path[-1] in lora.FACTORS} - step.trainable
    if idle and start.behind_adapters:
        modules = ", ".join(dict.fromkeys(x.module for x in weights if x.name in idle))
        raise UsageError(
            f"`lora`: `optimizer` never moves the adapters of {modules}. Give that module a label "
            "that trains: its own weights stay frozen all the same"
        )
