"""One trainer, as a process for `speed.py` to watch.

    python benchmarks/trial.py ours|Brax|rejax FOLDER FLAGS...

Ours is the `train` command. A peer gets the options that the same flags come to, and writes the
same `metrics.jsonl`. Its rows also say how long it has compiled for, which it does as it goes.
"""

import json
import resource
import sys
from pathlib import Path
from typing import Any


class Log:
    def __init__(self, folder: Path) -> None:
        import jax

        folder.mkdir()
        self._file = folder / "metrics.jsonl"
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._note)

    def _note(self, event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):  # a trace ends after the traces inside it
            self._spans = [*(span for span in self._spans if span[0] < start), (start, end)]

    def __call__(self, step: int, metrics: dict[str, Any]) -> None:
        row = {name: float(x) for name, x in metrics.items()} | {"env_steps": int(step)}
        row["compiling"] = sum(end - start for start, end in self._spans)
        with self._file.open("a") as file:
            print(json.dumps(row), file=file)


def ours(folder: Path, flags: list[str]) -> None:
    from ppo_freeze.cli.main import main

    if status := main(["train", *flags, "--physics=fused", "--no-verbose", f"--out={folder}"]):
        sys.exit(status)


def brax(folder: Path, flags: list[str]) -> None:
    from curves import Job
    from peer import brax_train

    from ppo_freeze._compat import accept_old_keywords
    from ppo_freeze.sim.source import playground_suite

    log, job = Log(folder), Job(" ".join(flags))
    options = dict(job.options)
    if playground_suite(job.typed["env"]):
        from mujoco_playground import wrapper

        accept_old_keywords()
        options["wrap_env_fn"] = wrapper.wrap_for_brax_training
    brax_train(job.env, progress_fn=log, policy_params_fn=lambda step, *_: log(step, {}), **options)


def rejax(folder: Path, flags: list[str]) -> None:
    """It has one size for both networks, and here it never evaluates."""
    import jax
    from curves import typed_of
    from rejax import PPO

    log, typed = Log(folder), typed_of(" ".join(flags))
    stride = typed["batch_size"] * typed["num_minibatches"] * typed["unroll_length"]
    ppo = PPO.create(
        env=f"brax/{typed['env']}",
        env_params={"backend": typed["backend"]},
        agent_kwargs={"hidden_layer_sizes": typed["policy_hidden_layer_sizes"]},
        num_envs=typed["num_envs"],
        num_steps=stride // typed["num_envs"],
        num_minibatches=typed["num_minibatches"],
        num_epochs=typed["num_updates_per_batch"],
        learning_rate=typed["learning_rate"],
        gamma=typed["discounting"],
        normalize_observations=typed["normalize_observations"],
    )
    state, iterate = jax.jit(ppo.init_state)(jax.random.PRNGKey(0)), jax.jit(ppo.train_iteration)
    between = max(typed["num_timesteps"] // (typed["num_evals"] - 1), stride)
    for step in range(stride, typed["num_timesteps"] + 1, stride):
        state = iterate(state)
        if step % between == 0:
            jax.block_until_ready(state)
            log(step, {})


def peak_bytes() -> int:
    """The GPU's, or else the process's."""
    import jax

    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    process *= 1 if sys.platform == "darwin" else 1024
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", process)


if __name__ == "__main__":
    trainer, folder, *flags = sys.argv[1:]
    {"ours": ours, "Brax": brax, "rejax": rejax}[trainer](Path(folder), flags)
    Path(folder, "peak_bytes").write_text(str(peak_bytes()))
