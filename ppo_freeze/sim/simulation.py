"""From a caller's env and options to a running batch, on the fastest physics that fits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from brax.envs.base import Env

from ppo_freeze._compat import accept_old_keywords, keep_models_local
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.batched import Batched, Vectorized, Wrapped
from ppo_freeze.sim.dynamics import observation_shapes
from ppo_freeze.sim.engine import Envs
from ppo_freeze.sim.episodes import Episodes
from ppo_freeze.sim.fused import announcing, opaque_engines
from ppo_freeze.sim.physics import choose_physics
from ppo_freeze.sim.randomization import draw
from ppo_freeze.sim.shifts.applied import can_be_undone
from ppo_freeze.sim.wrappers import copied


class Running(NamedTuple):
    episodes: Episodes
    engine: str  # fused, mujoco, xla or warp
    physics: str  # the same in words, and why if it isn't the fastest


@dataclasses.dataclass(frozen=True)
class Simulation:
    """How to run an env. The fields mean what the options of the same names do."""

    episode_length: int | None
    action_repeat: int = 1
    physics: str = "auto"
    randomization_fn: Callable[..., Any] | None = None
    wrap_env: bool = True
    wrap_env_fn: Callable[..., Any] | None = None
    persistent_info: tuple[str, ...] = ()
    training_steps: int = 0  # that a saved policy was trained for
    announce: Callable[[str], None] = lambda message: None
    was: str | None = None  # the engine of the run that is resumed, which `auto` keeps
    _made: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        keep_models_local()
        accept_old_keywords()

    def resuming(self, was: str) -> "Simulation":
        """Returns the same simulation, for going on with a run that had this physics."""
        resumed = dataclasses.replace(self, was=was)
        return self._made.setdefault(was, resumed)

    def observation_shapes(self, env: Env, size: int) -> Any:
        """Returns one env's observation shapes. This is quick, since it builds no physics."""
        return self._once(self._observation_shapes, env, size)

    def run(self, env: Env, size: int, key: jax.Array, num_devices: int = 1) -> Running:
        """Sets up `size` envs for each device. `key` draws their models, if they are randomized."""
        if self.randomization_fn:
            return self._run_shifted(env, size, num_devices, key)
        return self._once(self._run_shifted, env, size, num_devices, key=key)

    def _once(self, make: Callable[..., Any], env: Env, *sizes: int, **unkeyed: Any) -> Any:
        """Remembers a result, to spare later seeds the seconds that tracing an env takes."""
        name = make.__name__, id(env), sizes
        if name not in self._made:
            self._made[name] = env, make(env, *sizes, **unkeyed)  # the env, so that its id lasts
        return self._made[name][1]

    def _observation_shapes(self, env: Env, size: int) -> Any:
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
        name = type(env).__name__
        if self.wrap_env:
            raise UsageError(f"`wrap_env` is true, but {name} is batched already. Set it to false")
        raise UsageError(f"`wrap_env` is false, but {name} is not batched. Leave it true")

    def _run_shifted(self, env: Env, size: int, num_devices: int, key: jax.Array) -> Running:
        """Makes a shift's amounts inputs of the physics, unless the env needs them as numbers."""
        live = self.wrap_env and not self.wrap_env_fn and can_be_undone(env)
        try:
            return self._run(env, size, num_devices, key, live)
        except jax.errors.JAXTypeError:
            if not live:
                raise
        return self._run(env, size, num_devices, key, False)

    def _run(self, env: Env, size: int, num_devices: int, key: jax.Array, live: bool) -> Running:
        def batch(env: Env) -> Batched:
            return self._batched(env, size, key, num_devices, live)

        envs = Envs(env, size, batch)
        if self.randomization_fn and isinstance(envs.plain, Vectorized):
            envs.plain.check_reach()
        with announcing(self.announce):
            dynamics, engine, note = choose_physics(envs, self.physics, self.was)
        episodes = Episodes(
            dynamics,
            self.episode_length,
            self.action_repeat,
            self.persistent_info,
            self.training_steps,
        )
        return Running(episodes, engine, note)

    def _batched(
        self, env: Env, size: int, key: jax.Array, num_devices: int, live_shift: bool = False
    ) -> Batched:
        if not self.wrap_env:
            return Wrapped(env)
        if self.wrap_env_fn:
            drawn = None
            if self.randomization_fn:
                keys = jax.random.split(key, size)
                drawn = functools.partial(
                    draw, env=env, randomization_fn=self.randomization_fn, rng=keys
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
