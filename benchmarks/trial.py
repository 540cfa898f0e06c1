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
    from peer import brax_train, wrapper_for

    log, job = Log(folder), Job(" ".join(flags))
    options = job.train_keywords() | wrapper_for(job.config.task.env)
    brax_train(job.env, progress_fn=log, policy_params_fn=lambda step, *_: log(step, {}), **options)


def rejax(folder: Path, flags: list[str]) -> None:
    """It has one size for both networks, and here it never evaluates."""
    import jax
    from curves import config_of
    from rejax import PPO

    log, values = Log(folder), config_of(flags).values()
    stride = values["batch_size"] * values["num_minibatches"] * values["unroll_length"]
    ppo = PPO.create(
        env=f"brax/{values['env']}",
        env_params={"backend": values["backend"]},
        agent_kwargs={"hidden_layer_sizes": values["policy_hidden_layer_sizes"]},
        num_envs=values["num_envs"],
        num_steps=stride // values["num_envs"],
        num_minibatches=values["num_minibatches"],
        num_epochs=values["num_updates_per_batch"],
        learning_rate=values["learning_rate"],
        gamma=values["discounting"],
        normalize_observations=values["normalize_observations"],
    )
    state, iterate = jax.jit(ppo.init_state)(jax.random.PRNGKey(0)), jax.jit(ppo.train_iteration)
    between = max(values["num_timesteps"] // (values["num_evals"] - 1), stride)
    for step in range(stride, values["num_timesteps"] + 1, stride):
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
