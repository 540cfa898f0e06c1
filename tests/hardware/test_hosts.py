"""Runs of two processes on this machine, and what a process does as it joins a cluster."""

import os
import signal
import time

import jax
import pytest
import toy

import ppo_freeze
from ppo_freeze.api import compile_cache
from ppo_freeze.config.commands import Cluster
from ppo_freeze.training import cluster

SIZES = (
    "--num-envs 8 --batch-size 8 --num-minibatches 1 --unroll-length 4 --num-timesteps 64 "
    "--episode-length 6 --num-evals 2 --num-eval-envs 2 --num-updates-per-batch 1 "
    "--policy-hidden-layer-sizes 8 --value-hidden-layer-sizes 8"
)
# Process 1 does what the test says once it has joined, while process 0 waits for it.
JOINING = """
import sys, time
from ppo_freeze.cli import main
from ppo_freeze.config.commands import Cluster
from ppo_freeze.training import cluster
main._SECONDS_TO_STOP = 1
address, count, number = sys.argv[2::2]
with main._leaving_a_cluster_at_once():
    cluster.join(Cluster(False, address, int(count), int(number)))
    if number == "1":
        print("joined", flush=True)
        {}
    time.sleep(100)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "physics"),
    [
        pytest.param("hopper --backend spring", "fused", marks=pytest.mark.by_hand),
        ("CartpoleBalance", "xla"),
    ],
)
def test_two_hosts_train_on_real_physics(env, physics, hosts, tmp_path):
    flags = f"--env {env} --physics {physics} {SIZES} --out {tmp_path}"
    pair = hosts("-m", "ppo_freeze", "train", *flags.split())
    output = "".join(process.communicate(timeout=600)[0] for process in pair)
    assert [process.returncode for process in pair] == [0, 0], output
    assert "on 2 hosts" in output
    summary = toy.summary(tmp_path)
    assert (summary["env_steps"], summary["broken_episodes"]) == (64, 0)
    assert all(distance > 0 for distance in summary["moved"].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("deed", "status", "said"),
    [
        ("raise KeyError('lost')", 1, "KeyError: 'lost'"),
        ("sys.exit(7)", 7, ""),
        (f"import os; os.kill(os.getpid(), {signal.SIGTERM:d})", -signal.SIGTERM, ""),
    ],
    ids=["an error", "an exit", "SIGTERM"],
)
def test_a_host_that_stops_alone_does_not_wait_for_the_others(deed, status, said, hosts):
    _, process = hosts("-c", JOINING.format(deed))
    while (line := process.stdout.readline()) != "joined\n":
        assert line
    began = time.monotonic()
    assert process.wait(timeout=60) == status
    assert time.monotonic() - began < 10
    assert said in process.stdout.read()


@pytest.fixture
def settings(monkeypatch):
    """JAX's settings, in a process that is told that it has joined and got the first GPU."""
    values = dict(jax.config.values)
    monkeypatch.setattr(type(jax.config), "values", values, raising=False)
    monkeypatch.setattr(jax.config, "update", values.__setitem__)
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda *_, **__: values.update(jax_cuda_visible_devices="0")
    )
    for name in [x for x in os.environ if x.startswith(("SLURM_", "OMPI_"))]:
        monkeypatch.delenv(name)
    return values


@pytest.mark.parametrize(
    ("variables", "visible"),
    [
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "2"}, "all"),
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "16"}, "0"),
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "2", "JAX_LOCAL_DEVICE_IDS": "0"}, "0"),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "all"),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, "0"),
    ],
)
def test_a_process_alone_on_its_host_gets_all_its_gpus(variables, visible, settings, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cluster.join(Cluster(distributed=True))
    assert settings["jax_cuda_visible_devices"] == visible


@pytest.mark.parametrize(
    ("backend", "named", "kept"), [("gpu", None, False), ("gpu", "/x", True), ("cpu", None, True)]
)
def test_hosts_with_gpus_cache_only_where_they_are_told(
    backend, named, kept, settings, monkeypatch
):
    settings["jax_compilation_cache_dir"] = named or compile_cache._default_folder()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    with pytest.raises(ppo_freeze.UsageError, match="no env is named"):  # which comes after joining
        ppo_freeze.finetune("no such env", distributed=True)
    assert bool(settings["jax_compilation_cache_dir"]) == kept
