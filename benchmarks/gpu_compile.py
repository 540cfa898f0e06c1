"""Compiles the training iteration for an H100, on a machine that needs no GPU, and checks it.

    pip install jax-cuda13-plugin==JAX_VERSION nvidia-cuda-nvcc

It compiles the main job or the Go1's repair: on XLA's physics, on the CUDA kernel, and on eight
devices. A row fails if the host would wait inside the update while `max_kl` is unset, or if any of
the state is not donated. Waits outside the update are only listed. Nothing is run.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.compiled_programs import not_donated, waits_in
from benchmarks.options import add_choice, add_places, use_menagerie
from benchmarks.results import Results, Row
from benchmarks.speed import JOBS, command_of

CASES = {
    "plain": "--max-devices-per-host 1 --physics xla",
    "kernel": "--max-devices-per-host 1 --physics fused",
    "eight": "--max-devices-per-host 8 --physics fused",
}
# NVIDIA's published figures for the H100 SXM, under the names that XLA reads.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 80000000000  memory_bandwidth: 3350000000000
}
"""


class _LoweredError(Exception):
    """Stops the trainer, and carries its lowered iteration."""


@contextlib.contextmanager
def lowering_for_h100() -> Iterator[None]:
    """While it lasts, the function that the trainer maps over its devices is lowered for H100s."""
    shard_map, jit, meshes = jax.shard_map, jax.jit, {}

    def on_h100(function: Any, *, mesh: Mesh, **options: Any) -> Any:
        cards = topologies.get_topology_desc(
            "h100", "cuda", target_config=H100, topology=f"1x1x{mesh.size}"
        )
        mesh = Mesh(np.array(cards.devices), mesh.axis_names)
        mapped = shard_map(function, mesh=mesh, **options)
        meshes[id(mapped)] = mesh
        return mapped

    def intercepted(function: Any, **options: Any) -> Any:
        if id(function) not in meshes:
            return jit(function, **options)

        def shape(x: Any) -> jax.ShapeDtypeStruct:
            spec = getattr(getattr(x, "sharding", None), "spec", PartitionSpec())
            sharding = NamedSharding(meshes[id(function)], spec)
            return jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype, sharding=sharding)

        def lower(*args: Any) -> None:
            raise _LoweredError(jit(function, **options).lower(*jax.tree.map(shape, args)))

        return mock.Mock(lower=lower)

    with mock.patch.multiple(
        jax, shard_map=on_h100, jit=intercepted, default_backend=lambda: "gpu"
    ):
        yield


@contextlib.contextmanager
def unchecked_cuda_kernels() -> Iterator[None]:
    """While it lasts, nvcc builds the kernels and reports on each, and they are never run."""
    from ppo_freeze.sim.fused import build, engine

    target, run = build.cuda_target("9.0"), build.subprocess.run
    target.compiler.append("--resource-usage")

    def reporting(command: Any, **options: Any) -> Any:
        began, done = time.perf_counter(), run(command, **options)
        pattern = r"(\d+) bytes spill stores.*?Used (\d+) registers"
        if "--resource-usage" in command and (found := re.search(pattern, done.stderr, re.S)):
            seconds = time.perf_counter() - began
            print(f"  nvcc: {seconds:.0f} s, {found[2]} registers, {int(found[1]):,} bytes spilled")
        return done

    with (
        mock.patch.object(build, "current_target", lambda: target),
        mock.patch.object(build.subprocess, "run", reporting),
        mock.patch.object(engine, "_Check"),
    ):
        yield


def lowered_iteration(flags: list[str]) -> jax.stages.Lowered:
    from ppo_freeze.cli.main import main

    with tempfile.TemporaryDirectory() as folder, unchecked_cuda_kernels(), lowering_for_h100():
        try:
            sys.exit(main(["train", *flags, "--no-run-evals", "--no-verbose", f"--out={folder}"]))
        except _LoweredError as error:
            return error.args[0]


def check(flags: list[str], toolkit: Path) -> Row:
    from benchmarks.peers import config_of

    lowered, began = lowered_iteration(flags), time.perf_counter()
    options: Any = {"xla_gpu_autotune_level": 0, "xla_gpu_cuda_data_dir": str(toolkit)}
    compiled = lowered.compile(options)
    print(f"  XLA: {time.perf_counter() - began:.0f} s")
    waits, copied = waits_in(compiled.as_text() or ""), not_donated(compiled)
    for wait in waits:
        place = "IN THE UPDATE" if wait.in_update else "outside the update"
        print(f"  a wait {place}, {wait.times:,} an iteration: {wait.kind} at {wait.source[-100:]}")
    row: Row = {
        "waits_in_update": sum(wait.times for wait in waits if wait.in_update),
        "waits_outside": sum(wait.times for wait in waits if not wait.in_update),
        "not_donated": copied,
    }
    may_stop_early = config_of(flags).values()["max_kl"] is not None
    if copied or (row["waits_in_update"] and not may_stop_early):
        row["failed"] = "the host would wait, or the state would be copied"
    return row


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models", "policies")
    add_choice(parser, "--cases", CASES)
    parser.add_argument("--job", choices=JOBS, default="ant")


def run(options: argparse.Namespace, results: Results) -> None:
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        sys.exit(f"error: pip install jax-cuda13-plugin=={jax.__version__} nvidia-cuda-nvcc")
    use_menagerie(options)
    _, _, *flags = command_of(JOBS[options.job], options)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache  # no later run may take these kernels for checked
        from ppo_freeze.sim.fused.build import cuda_target

        toolkit = Path(cuda_target("9.0").compiler[0]).parent.parent
        for name in options.cases:
            row = check([*flags, *CASES[name].split()], toolkit)
            results.add("h100", f"{options.job}, {name}", row)
