"""The public functions at the smallest sizes at which a policy still takes a gradient step."""

import ppo_freeze

ITERATION = 64  # env steps
SIZES = {
    "num_envs": 8,
    "batch_size": 4,
    "num_minibatches": 2,
    "unroll_length": 8,
    "critic_warmup_iterations": 0,
    "episode_length": 4,
    "num_evals": 1,
    "num_eval_envs": 8,
}


def physics(env):
    """Gives C MuJoCo to MJX's models, since it has no kernel to build."""
    is_mjx = any(name in str(env) for name in ("Go1", "PickCube", "Peg"))
    return "mujoco" if is_mjx else "auto"


def shrink(patch):
    """Replaces the functions, which the command line calls too, by `patch(owner, name, new)`."""
    real = {name: getattr(ppo_freeze, name) for name in ppo_freeze.__all__}
    trained_on = {}

    def finetune(env=None, **options):
        if options.get("dry_run"):
            return real["finetune"](env, **options)
        extends = options.get("resume") and "num_timesteps" in options
        steps = 2 * ITERATION if extends else ITERATION
        options |= SIZES | {"num_timesteps": steps, "physics": physics(env), "check": False}
        run = real["finetune"](env, **options)
        for seed in list(run.seeds.values()) or [run]:
            moved = seed.summary["moved"]
            assert seed.summary["env_steps"] == steps
            assert any(moved[name] > 0 for name in moved if name.startswith("policy/")), moved
        trained_on[str(run.path)] = physics(env)
        return run

    def train(env, num_timesteps, **options):
        make_policy, params, metrics = real["train"](env, ITERATION, **options | SIZES)
        assert metrics["training/updates_taken"] > 0 and metrics["training/grad_norm"] > 0
        return make_policy, params, metrics

    def evaluate_policy(run, **options):
        engine = trained_on.get(str(getattr(run, "path", run)), "auto")
        return real["evaluate_policy"](run, **options | {"episodes": 8, "physics": engine})

    def collect_demos(run, **options):
        sizes = {"episodes": 10, "episode_length": 10, "physics": physics(options.get("env"))}
        return real["collect_demos"](run, **options | sizes)

    def clone_policy(*demos, **options):
        return real["clone_policy"](*demos, **options | {"epochs": 1})

    for function in (finetune, train, evaluate_policy, collect_demos, clone_policy):
        patch(ppo_freeze, function.__name__, function)
