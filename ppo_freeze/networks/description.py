"""A network as plain data, from which it can be made again without the caller's code."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from brax.training import distribution, networks, types
from brax.training.acme import running_statistics
from brax.training.agents.ppo.networks import PPONetworks, make_ppo_networks
from brax.training.agents.ppo.networks_vision import make_ppo_networks_vision
from brax.training.distribution import ParametricDistribution

from ppo_freeze.errors import UsageError, UsageTypeError, brief, unknown
from ppo_freeze.networks.base import BaseFunction, widening
from ppo_freeze.networks.modules import BuiltInNetworks, activation_name, stateless
from ppo_freeze.networks.normalizer import ClippedExcept, clipping
from ppo_freeze.networks.observations import Key, ObservationShapes, Preprocess, shapes_of
from ppo_freeze.networks.recurrent import make_recurrent_networks
from ppo_freeze.networks.residual import base_digest, make_base_networks
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree

Factory = Callable[..., PPONetworks]


def _make_unsquashed_networks(*args: Any, **options: Any) -> PPONetworks:
    """Returns Brax's MLP as its cloning trains it under `tanh_squash=False`."""
    made = make_ppo_networks(*args, **options)
    made.parametric_action_distribution._postprocessor = distribution.IdentityPostprocessor()
    return made


FACTORIES: dict[str, Factory] = {
    "base": make_base_networks,
    "recurrent": make_recurrent_networks,
    "brax_mlp": make_ppo_networks,
    "brax_mlp_unsquashed": _make_unsquashed_networks,
    "brax_vision": make_ppo_networks_vision,
}


@dataclasses.dataclass(frozen=True)
class Description:
    """Which factory made a network, with what. `kind` is "custom" for a user's own."""

    kind: str
    options: dict[str, Any]
    observation_size: Any  # a shape, or a dict of those to any depth
    action_size: int
    normalize_observations: bool
    clipped_except: ClippedExcept = None  # which normalized observations are clipped
    altered: bool = False  # whether the user's factory changed the policy that `kind` makes
    base_digest: str | None = None  # of the base's weights when a bounded residual was put on them

    def __post_init__(self) -> None:
        # JSON turns tuples into lists. Shapes go back, and options are kept as JSON has them.
        object.__setattr__(self, "observation_size", shapes_of(self.observation_size))
        object.__setattr__(self, "options", json.loads(json.dumps(self.options)))

    @property
    def graph(self) -> GraphSpec | None:
        """The base, if it is an imported graph."""
        return GraphSpec(**self.base_spec) if "nodes" in self.base_spec else None

    @property
    def base_spec(self) -> dict[str, Any]:
        """The fields that describe the base; none if the network has none."""
        return self.options.get("spec", {})

    @property
    def policy_obs_key(self) -> str:
        """The key that the policy reads, where observations are a dict."""
        return self.options.get("policy_obs_key") or "state"

    @property
    def needs_code(self) -> bool:
        """Whether the network or its base is the user's own, which no checkpoint can hold."""
        return self.kind not in FACTORIES or self.altered or "function" in self.base_spec

    def base_has_trained(self, policy: Tree) -> bool:
        """Returns whether the base in these variables has changed under its bounded residual."""
        return self.base_digest not in (None, base_digest(policy))

    def columns(self, key: Key, size: int) -> list[int] | None:
        """Returns the entries that a widened base reads, as `widening` asks for them."""
        return self.options.get("columns")

    def factory(self, base: BaseFunction | None = None) -> Factory:
        """Returns what makes the network. If its base is a function, `base` must be that."""
        name = self.base_spec.get("function")
        if name and not base:
            raise UsageError(
                f"the base of this policy is the function {name}, which a checkpoint can't hold: "
                "give it again, as `base` or in the `network_factory`"
            )
        if base and not name:
            raise UsageError("`base`: this policy's base is no function, so it needs none")
        if self.kind not in FACTORIES or self.altered:
            raise UsageError(
                "this policy has a network of the user's own, which a checkpoint can't describe: "
                "pass the `network_factory` that it was trained with"
            )
        options = self.options | {"spec": base} if base else self.options
        return bind_factory(self.kind, options)

    def build(self, factory: Factory | None = None) -> PPONetworks:
        """Returns the networks, from `factory` if given."""
        sizes = self.observation_size, self.action_size
        with widening(self.columns if self.options.get("widen") else None):
            made = build(factory or self.factory(), *sizes, self.normalize_observations)
        return self.clipping(made)

    def clipping(self, made: PPONetworks) -> PPONetworks:
        """Returns the networks that a factory has made, clipping what this describes."""
        return clipping(made, self.clipped_except, self.policy_obs_key)


def bind_factory(kind: str, options: Mapping[str, Any]) -> Factory:
    """Returns a built-in factory with plain `options` filled in."""
    options = dict(options)
    for key in options.keys() & {"activation", "cnn_activation"}:
        name = activation_name(options[key])
        options[key] = name if kind == "base" else networks.ACTIVATION[name]
    return functools.partial(FACTORIES[kind], **options)


def build(
    factory: Factory, observation_size: ObservationShapes, action_size: int, normalize: bool
) -> PPONetworks:
    """Calls a network factory as Brax does."""
    preprocess = _preprocessor(normalize)
    try:
        made = factory(observation_size, action_size, preprocess_observations_fn=preprocess)
    except KeyError as error:
        if not isinstance(observation_size, Mapping):
            raise
        key = str(error.args[0])
        raise UsageError(
            f"`network_factory`: {unknown('observation', key, observation_size)}"
        ) from error
    except TypeError as error:
        raise UsageTypeError(f"`network_factory`: {brief(error)}") from error
    except IndexError as error:
        raise UsageError(
            f"`network_factory`: it fails on observations of shape {observation_size} "
            f"({brief(error)}). Give a scalar that a network reads the shape (1,)"
        ) from error
    if not hasattr(made, "policy_network"):
        raise UsageTypeError(
            f"`network_factory`: it returned a {type(made).__name__}, not PPONetworks"
        )
    return made if isinstance(made, BuiltInNetworks) else stateless(made)


def _preprocessor(normalize: bool) -> Preprocess:
    return running_statistics.normalize if normalize else types.identity_observation_preprocessor


def is_altered(made: PPONetworks, normalize: bool) -> bool:
    """Returns whether a user's factory took built-in networks and changed how their policy acts."""
    if not isinstance(made, BuiltInNetworks):
        return False
    now = made.policy_network, made.parametric_action_distribution, _preprocessor(normalize)
    return now != made.as_made


def describe(factory: Factory, made: PPONetworks) -> tuple[str, dict[str, Any]]:
    """Returns the kind and options of the networks that `factory` has `made`."""
    if isinstance(made, BuiltInNetworks):
        return made.kind, made.options
    given: dict[str, Any] = {}
    while isinstance(factory, functools.partial) and not factory.args:
        given = factory.keywords | given
        factory = factory.func
    for kind, known in FACTORIES.items():
        if factory is known:
            defaults = {n: p.default for n, p in inspect.signature(known).parameters.items()}
            try:
                return kind, plain_options({**defaults, **given})
            except UsageError:  # an activation that has no name
                break
    return "custom", {"distribution_type": _distribution_type(made.parametric_action_distribution)}


def _distribution_type(given: ParametricDistribution) -> str:
    """Returns Brax's name for one of its distributions as it makes them, and otherwise "custom"."""
    form = type(given), type(getattr(given, "_postprocessor", None))
    return {
        (distribution.NormalTanhDistribution, distribution.TanhBijector): "tanh_normal",
        (distribution.NormalDistribution, distribution.IdentityPostprocessor): "normal",
    }.get(form, "custom")


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those options of Brax's factories that shape the function, as JSON can hold them."""
    plain: dict[str, Any] = {}
    for key, value in options.items():
        initializer = key.endswith(("_init_fn", "_init_kwargs", "observations_fn"))
        if key.endswith("activation"):
            plain[key] = activation_name(value)
        elif not initializer and value is not inspect.Parameter.empty:
            value = value.tolist() if hasattr(value, "tolist") else value
            plain[key] = [int(x) for x in value] if isinstance(value, tuple | list) else value
    return plain
