"""From a caller's env and options to a running batch, on the fastest physics that fits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ppo_freeze.console import as_written
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.batched import Vectorized, Wrapped, draw
from ppo_freeze.sim.dynamics import Dynamics, observation_shapes
from ppo_freeze.sim.episodes import Episodes
from ppo_freeze.sim.fused import FusionError, announcing, opaque_engines
from ppo_freeze.sim.fusing import fuse
from ppo_freeze.sim.kernels import on_kernels
from ppo_freeze.sim.placement import keep_models_local
from ppo_freeze.sim.shift import can_be_undone
from ppo_freeze.sim.warp import is_on_warp, seed_by_seed, warp_hint
from ppo_freeze.sim.wrappers import copied


class Running(NamedTuple):
    episodes: Episodes
    fused: bool
    physics: str  # which, and why if it isn't the fastest


@dataclasses.dataclass(frozen=True)
class Simulation:
    """How to run an env. The fields mean what the options of the same names do."""

    episode_length: int | None
    action_repeat: int = 1
    fused_physics: str = "auto"
    randomization_fn: Callable[..., Any] | None = None
    wrap_env: bool = True
    wrap_env_fn: Callable[..., Any] | None = None
    persistent_info: tuple[str, ...] = ()
    training_steps: int = 0  # that a saved policy was trained for
    announce: Callable[[str], None] = lambda message: None
    was_fused: bool | None = None  # in the run that is resumed, whose physics `auto` keeps
    saved: bool = False  # whether the options are a saved run's, and so not to be refused
    _made: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        keep_models_local()

    def resuming(self, was_fused: bool) -> "Simulation":
        """Returns the same simulation, for going on with a run that had this physics."""
        resumed = dataclasses.replace(self, was_fused=was_fused, saved=True)
        return self._made.setdefault(was_fused, resumed)

    def observation_shapes(self, env: Any, size: int) -> Any:
        """Returns one env's observation shapes. This is quick, since it builds no physics."""
        return self._once(self._observation_shapes, env, size)

    def run(self, env: Any, size: int, key: jax.Array, num_devices: int = 1) -> Running:
        """Sets up `size` envs for each device. `key` draws their models, if they are randomized."""
        if self.randomization_fn:
            return self._run_shifted(env, size, num_devices, key)
        return self._once(self._run_shifted, env, size, num_devices, key=key)

    def _once(self, make: Callable[..., Any], env: Any, *sizes: int, **unkeyed: Any) -> Any:
        """Remembers a result, to spare later seeds the seconds that tracing an env takes."""
        name = make.__name__, id(env), sizes
        if name not in self._made:
            self._made[name] = env, make(env, *sizes, **unkeyed)  # the env, so that its id lasts
        return self._made[name][1]

    def _observation_shapes(self, env: Any, size: int) -> Any:
        def shapes(wrap_env: bool) -> Any:
            plain = dataclasses.replace(self, randomization_fn=None, wrap_env=wrap_env)
            batched = plain._batched(copied(env), size, jax.random.PRNGKey(0), 1)
            with opaque_engines():
                start = jax.eval_shape(batched.reset, [], jax.ShapeDtypeStruct((size, 2), "uint32"))
            return observation_shapes(start, size)

        try:
            return shapes(self.wrap_env)
        except Exception as error:
            try:
                shapes(not self.wrap_env)
            except Exception:
                raise error from error.__cause__
        raise UsageError(
            f"`wrap_env` is true, but {type(env).__name__} is batched already. Set it to false"
            if self.wrap_env
            else f"`wrap_env` is false, but {type(env).__name__} is not batched. Leave it true"
        )

    def _run_shifted(self, env: Any, size: int, num_devices: int, key: jax.Array) -> Running:
        """Makes a shift's amounts inputs of the physics, unless the env needs them as numbers."""
        live = self.wrap_env and not self.wrap_env_fn and can_be_undone(env)
        try:
            return self._run(env, size, num_devices, key, live)
        except jax.errors.JAXTypeError:
            if not live:
                raise
        return self._run(env, size, num_devices, key, False)

    def _run(self, env: Any, size: int, num_devices: int, key: jax.Array, live: bool) -> Running:
        def batched(env: Any) -> Vectorized | Wrapped:
            return self._batched(env, size, key, num_devices, live)

        def running(dynamics: Dynamics, fused: bool, physics: str) -> Running:
            episodes = Episodes(
                dynamics,
                self.episode_length,
                self.action_repeat,
                self.persistent_info,
                self.training_steps,
            )
            return Running(episodes, fused, physics)

        plain = functools.cache(lambda: batched(copied(env)))
        if self.randomization_fn and isinstance(each := plain(), Vectorized):
            each.check_reach(self.saved)
        if self.fused_physics != "on" and is_on_warp(env):
            dynamics = Dynamics(plain(), size).changed(seed_by_seed)
            return running(dynamics, False, "MuJoCo's own warp physics")
        reason = "as asked"
        if self.fused_physics == "auto" and self.was_fused is False:
            reason = "as in the run that is resumed"
        elif self.fused_physics != "off":
            free = self.fused_physics == "auto" and not self.was_fused
            try:
                fused = fuse(env, worthwhile=free)
                if free and jax.default_backend() != "cpu":
                    raise FusionError(
                        "on a GPU the kernel is untried, and needs `fused_physics` on"
                    )
                with announcing(self.announce):
                    dynamics = on_kernels(batched(fused), plain, size)
                return running(dynamics, True, "fused into one native kernel")
            except FusionError as error:
                if self.fused_physics == "on":
                    raise UsageError(f"`fused_physics` is on, but {error}") from None
                reason = as_written(f"so slower: {error}{warp_hint(env) if free else ''}")
        dynamics = Dynamics(plain(), size)
        return running(dynamics, False, f"through XLA, not fused, {reason}")

    def _batched(
        self, env: Any, size: int, key: jax.Array, num_devices: int, live_shift: bool = False
    ) -> Vectorized | Wrapped:
        if not self.wrap_env:
            return Wrapped(env)
        if self.wrap_env_fn:
            keys, randomize = jax.random.split(key, size), self.randomization_fn
            drawn = randomize and functools.partial(
                draw, env=env, randomization_fn=randomize, rng=keys
            )
            wrapped = self.wrap_env_fn(
                env,
                episode_length=self.episode_length,
                action_repeat=self.action_repeat,
                randomization_fn=drawn,
            )
            return Wrapped(wrapped)
        keys = jax.random.split(key, size * num_devices)
        return Vectorized(env, self.randomization_fn, keys, live_shift)
