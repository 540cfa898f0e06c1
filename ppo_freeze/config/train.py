"""Every option of training, with its default and help. Those that Brax has keep its defaults.

This file imports nothing slow, because `--help` reads it.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.config import kinds, references
from ppo_freeze.config.kinds import choice, integer, real, scheduled, switch, text
from ppo_freeze.config.optimizers import AtLearningRate
from ppo_freeze.config.options import Options, is_plain, option, options_of
from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.config.references import function, path
from ppo_freeze.errors import UsageError
from ppo_freeze.imports import require

Function = Callable[..., Any]
BACKENDS = ("positional", "spring", "generalized", "mjx")
MAX_ENVS = 2**22
MAX_STEPS_AN_ITERATION = 2**30

_layer_sizes = kinds.listed(integer(1, 2**16))


@dataclasses.dataclass(frozen=True)
class Task(Options):
    """The env"""

    env: Any = option(
        None,
        references.env,
        "a name from Brax or Playground, a deploy config.yaml, robot.toml or file.py:Class",
    )
    backend: str | None = option(None, choice(*BACKENDS), f"Brax's physics: {', '.join(BACKENDS)}")
    env_shift: str | None = option(
        None,
        kinds.text_list,
        "changed physics: strength:hip_1+ankle_1=0.2,mass=2,friction=0.5,delay=1",
    )
    env_args: dict[str, Any] | None = option(
        None,
        kinds.arguments,
        "NAME=VALUE,... for its constructor, such as a=1,b=[2,3]; laid over a run's",
    )

    def record(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps of these options, so that the env can be made again."""
        values = vars(self) | {"env_args": self.env_args or {}}
        if values["env_args"].get("backend", self.backend) != self.backend:
            values["backend"] = None  # the argument wins
        if isinstance(self.env, str) and is_plain(values["env_args"]):
            return values
        return {"env_shift": self.env_shift} if self.env_shift else {}


@dataclasses.dataclass(frozen=True)
class Architecture(Options):
    """The network: MLPs, a memory, or a residual on --base. What isn't set is the factory's own"""

    base: PolicySource | None = option(
        None, references.base, "put a residual on this policy, or on a function: file.py:name"
    )
    policy_hidden_layer_sizes: tuple[int, ...] | None = option(
        None, _layer_sizes, "of the policy or the residual, such as 128,128"
    )
    value_hidden_layer_sizes: tuple[int, ...] | None = option(
        None, _layer_sizes, "of the critic, such as 128,128"
    )
    activation: str | None = option(None, text, "swish, relu, tanh, elu, ...")
    memory: str | None = option(
        None,
        choice("lstm", "gru"),
        "give the policy, or the residual, and the critic an lstm or a gru",
    )
    memory_size: int | None = option(None, integer(1, 2**16), "its width; by default 128")
    distribution_type: str | None = option(
        None, choice("tanh_normal", "normal"), "of Brax's MLP: tanh_normal or normal"
    )
    init_noise_std: float | None = option(
        None, real(above=True), "the starting noise of a residual or a normal distribution"
    )
    execute_steps: int | None = option(
        None, integer(), "of each chunk that a policy plans, how many actions to use; else all"
    )
    policy_obs_key: str | None = option(None, text, "what the policy reads of a dict")
    value_obs_key: str | None = option(
        None, text, "what the critic reads of a dict; for a base, privileged_state if there is one"
    )


@dataclasses.dataclass(frozen=True)
class Sizes(Options):
    """How much to train, and in what batches"""

    num_timesteps: int = option(0, integer(0), "env steps, rounded up to a whole iteration")
    num_envs: int = option(1, integer(1, MAX_ENVS), "envs that run side by side, on all devices")
    unroll_length: int = option(10, integer(1, 1e6), "steps in a segment, over which GAE runs")
    batch_size: int = option(32, integer(1, 1e8), "segments in a minibatch")
    num_minibatches: int = option(16, integer(1, 1e6), "minibatches in an iteration's batch")
    num_updates_per_batch: int = option(2, integer(1, 1e4), "passes over each batch")
    seed: int = option(0, integer(0, 2**32 - 1), "decides every random number of the run")
    num_seeds: int = option(1, integer(1, 256), "train this many side by side, from `seed` upward")
    max_devices_per_host: int | None = option(None, integer(), "use no more devices than this")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed + self.num_seeds > 2**32:
            raise UsageError(f"`num_seeds`: seeds end at {2**32 - 1:,}; lower `seed`")
        segments = self.batch_size * self.num_minibatches
        if segments % self.num_envs:
            unit = self.num_envs // math.gcd(self.num_envs, self.num_minibatches)
            small = [d for d in range(1, math.isqrt(segments) + 1) if segments % d == 0]
            divisors = small + [segments // d for d in small]
            envs = min(divisors, key=lambda d: abs(d - self.num_envs))
            raise UsageError(
                f"`batch_size` {self.batch_size} x `num_minibatches` {self.num_minibatches} is no "
                f"multiple of `num_envs` {self.num_envs}. The nearest that fit: `batch_size` "
                f"{nearest_multiple(self.batch_size, unit)}, or `num_envs` {envs}"
            )
        if segments * self.unroll_length > MAX_STEPS_AN_ITERATION:
            raise UsageError(
                f"an iteration of {segments * self.unroll_length:,} steps is past the limit of "
                f"{MAX_STEPS_AN_ITERATION:,}: lower `batch_size`, `num_minibatches` "
                "or `unroll_length`"
            )


@dataclasses.dataclass(frozen=True)
class Envs(Options):
    """How envs run"""

    episode_length: int | None = option(None, integer(1, 2**24), "env steps before the time limit")
    action_repeat: int = option(1, integer(1, 1e4), "env steps that each action is held for")
    physics: str = option(
        "auto",
        choice("auto", "fused", "xla", "mujoco"),
        "auto, fused (a native kernel), xla, or mujoco (C MuJoCo, for an MJX env)",
    )
    randomization_fn: Function | None = option(
        None, function, "(model, rng) -> (model, in_axes): a model for each env"
    )
    wrap_env: bool = option(True, switch, "if not, the env is already batched and restarts itself")
    wrap_env_fn: Function | None = option(None, function, "your own wrapper, in Brax's form")
    num_resets_per_eval: int = option(0, integer(0), "restarts of all envs between evaluations")
    unshifted_share: float = option(
        0.0, real(0, 0.99), "the share of envs that train without the shift, to keep the old skill"
    )
    disturbances: bool = option(
        False,
        switch,
        "train with sensor noise, pushes, commands to stand and empty histories",
    )
    persistent_info: tuple[str, ...] = option(
        (),
        kinds.listed(text),
        "keys of the env's info that outlast an episode; each evaluation starts them afresh",
    )
    vision: bool = option(False, switch, "the env renders pixels, so `action_repeat` must be 1")
    augment_pixels: bool = option(False, switch, "shift pixels/... observations while learning")
    use_pmap_on_reset: bool = option(True, switch, "Brax's; there is no pmap here to switch off")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.wrap_env and self.episode_length is None:
            raise UsageError(
                "`episode_length`: give the number of steps in an episode, such as 1000"
            )
        if self.persistent_info and (self.wrap_env_fn or not self.wrap_env):
            raise UsageError("`persistent_info`: the env's own wrappers restart it, so they decide")
        if self.disturbances and (self.wrap_env_fn or not self.wrap_env):
            raise UsageError("`disturbances` can't be added to an env that its own wrappers batch")
        if self.vision and self.action_repeat != 1:
            raise UsageError("`action_repeat` would render unused frames; use the env's n_frames")


@dataclasses.dataclass(frozen=True)
class Networks(Options):
    """Which networks, where their weights come from, and what is frozen"""

    freeze: tuple[str, ...] = option(
        (), kinds.module_names("policy"), "modules that don't train, by name"
    )
    unfreeze: dict[str, int] | None = option(
        None,
        kinds.table(integer(0), "@"),
        "NAME@STEP,...: modules that are frozen until that step",
    )
    lora: tuple[str, ...] = option(
        (),
        kinds.listed(text),
        "modules whose dense layers train only by an adapter; they can't also be in `freeze`",
    )
    lora_rank: int = option(4, integer(1, 2**12), "the rank of each adapter")
    residual_bound: float | None = option(
        None, real(1e-6, 1e6), "the most that a residual adds to an action; usually 1"
    )
    network_factory: Function | None = option(
        None, function, "makes the networks, as in Brax; by default Brax's MLPs", alias="--network"
    )
    init_from: tuple[PolicySource, ...] = option(
        (), references.policies, "PATH[:Module,Old=New]: weights to start from; may be repeated"
    )
    restore_checkpoint_path: PolicySource | None = option(
        None, references.policy, "a whole checkpoint to start from"
    )
    restore_params: Any = option(
        None, kinds.python_object, "(normalizer, policy, value) to start from"
    )
    restore_value_fn: bool = option(True, switch, "if not, the critic starts fresh")
    widen: bool = option(
        False,
        switch,
        "the observation has more entries than the loaded policy's: at its end, or more history. "
        "It must be flat, and go straight into a dense layer",
    )
    assume: dict[str, Any] | None = option(
        None, kinds.table(kinds.python_object), "NAME=VALUE,...: what imported files don't record"
    )
    matmul_precision: str = option(
        "auto",
        choice("auto", "float32", "bfloat16"),
        "of networks, never of physics: auto (float32, unless JAX's own default is set), float32, "
        "or bfloat16 for flax's Dense and Conv layers of 64 features or more",
    )


@dataclasses.dataclass(frozen=True)
class Objective(Options):
    """The loss. Those marked * take a schedule in env steps, such as 0.9@0,0.99@10M"""

    discounting: Any = option(0.9, scheduled(real(0, 1)), "* gamma")
    gae_lambda: Any = option(0.95, scheduled(real(0, 1)), "* lambda of the advantage estimate")
    entropy_cost: Any = option(1e-4, scheduled(real(-math.inf)), "* weight of the entropy bonus")
    clipping_epsilon: Any = option(0.3, scheduled(real(above=True)), "* clip range of the ratio")
    residual_scale: Any = option(
        None, scheduled(real()), "* factor on the residual, before it is bounded"
    )
    pretrained_kl_cost: Any = option(
        0.0, scheduled(real()), "* weight of the KL from the policy that the run starts with"
    )
    change_cost: Any = option(
        0.0, scheduled(real()), "* weight of the action's distance from the starting policy's"
    )
    hold_cost: Any = option(
        0.0, scheduled(real()), "* weight of that distance in unshifted envs, which seek no reward"
    )
    roughness_cost: Any = option(
        0.0, scheduled(real()), "* weight of actions that are much rougher than in unshifted envs"
    )
    tracking_bonus: float = option(
        0.0, real(), "a reward of up to this much a second, for following a velocity closely"
    )
    reward_share: float | None = option(
        None, real(), "train for the env's success; its reward counts at most this share of that"
    )
    loss_terms: dict[str, Any] | None = option(
        None, references.named_objects, "losses of your own, each logged under its name"
    )
    reward_scaling: float = option(1.0, real(-math.inf), "factor on rewards, in the loss only")
    normalize_advantage: bool = option(True, switch, "standardize each minibatch's advantages")
    vf_loss_coefficient: float = option(0.5, real(), "weight of the critic's loss")
    clipping_epsilon_value: float | None = option(
        None, real(above=True), "clip range of the value, or the distributional critic's kappa"
    )
    use_distributional_critic: bool = option(False, switch, "the critic gives quantiles")
    bootstrap_on_timeout: bool = option(False, switch, "bootstrap where info['time_out'] is set")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_distributional_critic and self.clipping_epsilon_value is None:
            raise UsageError(
                "`use_distributional_critic` needs `clipping_epsilon_value`, as its kappa"
            )


@dataclasses.dataclass(frozen=True)
class Teaching(Options):
    """Learning from another policy"""

    teacher: Any = option(
        None,
        references.teacher,
        "a policy whose actions to learn; it may read other observations",
    )
    teacher_assume: dict[str, Any] | None = option(
        None, kinds.table(kinds.python_object), "laid over `assume`, for the teacher alone"
    )
    distill_steps: int = option(0, integer(0), "first env steps, in which only the teacher counts")
    distill_noise_std: float = option(
        0.1, real(above=True), "the noise that the student learns to act with in those steps"
    )
    teacher_cost: Any = option(
        None, scheduled(real()), "the teacher's weight afterwards; by default 0.1, falling to 0"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("teacher_assume", "distill_steps", "teacher_cost"):
            if self.teacher is None and getattr(self, name):
                raise UsageError(f"`{name}` needs `teacher`")


@dataclasses.dataclass(frozen=True)
class Optimization(Options):
    """The optimizer"""

    optimizer: Any = option(None, references.optimizer, "any optax optimizer, or soap; else Adam")
    learning_rate: Any = option(
        1e-4, scheduled(real()), "a rate, or a schedule in env steps: 1e-3@0,1e-4@2M"
    )
    module_learning_rates: dict[str, float] | None = option(
        None, kinds.table(real()), "NAME=RATE,...: other rates for some modules"
    )
    max_grad_norm: float | None = option(None, real(above=True), "clip the gradient to this norm")
    critic_warmup_iterations: int = option(
        0, integer(0), "first iterations, in which only the critic learns"
    )
    max_kl: float | None = option(
        None, real(above=True), "end an iteration's updates once the policy has moved this far"
    )
    post_update_fn: Function | None = option(
        None, function, "(params, opt_state) -> params, after each update"
    )
    optimizer_view: str | None = option(
        None,
        choice("networks", "dict", "variables", "modules"),
        "what a label function gets: networks, dict, variables or modules",
    )
    learning_rate_schedule: str | None = option(
        None, choice("NONE", "ADAPTIVE_KL"), "ADAPTIVE_KL steers the rate toward `desired_kl`"
    )
    desired_kl: float = option(0.01, real(above=True), "the KL that the adaptive rate aims at")
    learning_rate_schedule_min_lr: float = option(1e-5, real(), "the adaptive rate's floor")
    learning_rate_schedule_max_lr: float = option(1e-2, real(), "the adaptive rate's ceiling")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adaptive and not isinstance(self.learning_rate, float):
            raise UsageError("`learning_rate` can't follow both a schedule and ADAPTIVE_KL")
        low, high = self.learning_rate_schedule_min_lr, self.learning_rate_schedule_max_lr
        if self.adaptive and low > high:
            raise UsageError(
                f"`learning_rate_schedule_min_lr` {low:g} is above "
                f"`learning_rate_schedule_max_lr` {high:g}"
            )

    @property
    def adaptive(self) -> bool:
        return self.learning_rate_schedule == "ADAPTIVE_KL"

    @property
    def own_optimizer(self) -> bool:
        """Whether the optimizer came ready-made, with a rate of its own."""
        return self.optimizer is not None and not isinstance(self.optimizer, AtLearningRate)

    @property
    def sets_the_rate(self) -> bool:
        """Whether `learning_rate` decides the size of the optimizer's steps."""
        return not self.own_optimizer or self.adaptive or not isinstance(self.learning_rate, float)


@dataclasses.dataclass(frozen=True)
class Pruning(Options):
    """Gradual magnitude pruning of the policy's trainable kernels"""

    sparsity: float = option(0.0, real(0, 0.999), "the share of each kernel that ends up zero")
    pruning_steps: tuple[int, ...] = option(
        (), kinds.listed(integer(0)), "FIRST,LAST env step; by default 10% and 60% of the way"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        steps = self.pruning_steps
        if steps and not (len(steps) == 2 and steps[0] < steps[1]):
            raise UsageError(f"`pruning_steps`: expected a step and a later one, got {list(steps)}")


@dataclasses.dataclass(frozen=True)
class Normalization(Options):
    """The observation normalizer"""

    normalize_observations: bool = option(False, switch, "by their running mean and deviation")
    hold_normalizer: bool | None = option(
        None,
        switch,
        "keep all its statistics still, or none; by default those before frozen weights",
    )
    normalize_until_count: int | None = option(
        None, integer(0), "stop after this many observations"
    )
    normalize_observations_std_eps: float = option(0.0, real(), "added to the variance")
    normalize_observations_mode: str = option("welford", choice("welford", "ema"), "welford or ema")


@dataclasses.dataclass(frozen=True)
class Evaluation(Options):
    """Evaluation and callbacks"""

    num_evals: int = option(1, integer(0, 1e7), "evaluations; even with 1, step 0 is scored too")
    num_eval_envs: int = option(128, integer(1, MAX_ENVS), "episodes in an evaluation")
    deterministic_eval: bool = option(False, switch, "evaluate the mode, not samples")
    run_evals: bool = option(True, switch, "if not, callbacks get training metrics alone")
    eval_env: Any = option(None, kinds.python_object, "another env to evaluate on")
    progress_fn: Function | None = option(
        None, function, "(step, metrics), at each evaluation", saved=False
    )
    policy_params_fn: Function | None = option(
        None, function, "(step, make_policy, params), at step 0 and each evaluation", saved=False
    )
    log_training_metrics: bool = option(
        False, switch, "also give `progress_fn` episode/... metrics"
    )
    training_metrics_steps: int | None = option(
        None, integer(), "env steps between those; by default an iteration"
    )


@dataclasses.dataclass(frozen=True)
class Safeguards(Options):
    """For a run that starts from a trained policy"""

    check: bool = option(True, switch, "end by comparing the new policy with that one")
    base_may_fail: bool = option(
        False, switch, "train even if that one fails in the env without the shift"
    )


@dataclasses.dataclass(frozen=True)
class Output(Options):
    """What is saved and shown"""

    out: str | None = option(
        None,
        path,
        "a new folder for the run's config, metrics, checkpoints",
        saved=False,
        per_seed=True,
    )
    resume: str | None = option(
        None, path, "a run folder to go on with", saved=False, per_seed=True
    )
    checkpoint_seconds: float = option(600.0, real(), "save this often, besides at each evaluation")
    keep_checkpoints: int = option(3, integer(2), "keep this many of the latest, and the best")
    save_checkpoint_path: str | None = option(
        None, path, "also save each evaluated policy for Brax", per_seed=True
    )
    tensorboard: bool = option(
        False, switch, "also write metrics and histograms to OUT/tensorboard"
    )
    wandb: str | None = option(None, text, "also send them to this Weights & Biases project")
    verbose: bool = option(
        True, switch, "print the start-up table, progress and summary", saved=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        paths = {Path(x).expanduser().resolve() for x in (self.out, self.resume) if x}
        if len(paths) > 1:
            raise UsageError("`resume` goes on in the run's own folder, so `out` can't be another")
        if self.tensorboard and not paths:
            raise UsageError("`tensorboard` writes into the run folder, so it needs `out`")
        if self.wandb:
            require("wandb", "wandb")

    @property
    def folder(self) -> Path | None:
        given = self.resume or self.out
        return Path(given).expanduser() if given else None


# Those of `train`, to which the caller brings an env and a network factory.
TRAIN_GROUPS: list[type[Options]] = [
    Sizes,
    Envs,
    Networks,
    Objective,
    Teaching,
    Optimization,
    Pruning,
    Normalization,
    Evaluation,
    Output,
]
# Those of a run's config file.
GROUPS: list[type[Options]] = [Task, Architecture, Safeguards, *TRAIN_GROUPS]
OPTIONS = options_of(GROUPS)
TASK, ARCHITECTURE = options_of([Task]), options_of([Architecture])


def steps_per_iteration(values: Mapping[str, Any]) -> int:
    factors = "batch_size", "num_minibatches", "unroll_length", "action_repeat"
    return math.prod(values.get(name, OPTIONS[name].default) for name in factors)


def gradient_steps(values: Mapping[str, Any]) -> int:
    """Returns how many a whole run takes; with `max_kl`, at most."""
    iterations = -(-values["num_timesteps"] // steps_per_iteration(values))
    return iterations * values["num_updates_per_batch"] * values["num_minibatches"]


def nearest_multiple(value: int, unit: int) -> int:
    return max(round(value / unit), 1) * unit
