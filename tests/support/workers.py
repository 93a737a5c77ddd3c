"""Test programs in processes of their own, since JAX fixes its devices when it starts."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest


def run_workers(module, *commands):
    """Each command's findings. The workers run side by side, and none outlives the call."""
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    # Compiling is nearly all of their time.
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    with ExitStack() as stack:
        # Files, since a worker that filled a pipe would keep the others waiting for it.
        workers, outputs = [], [stack.enter_context(tempfile.TemporaryFile()) for _ in commands]
        for command, output in zip(commands, outputs, strict=True):
            worker = subprocess.Popen(
                [sys.executable, "-m", module.__name__, *map(str, command)],
                cwd=Path(__file__).parents[2],
                env=environment,
                stdout=output,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        assert [worker.wait(timeout=900) for worker in workers] == [0] * len(workers)
        for output in outputs:
            output.seek(0)
        return [json.loads(output.readlines()[-1]) for output in outputs]


def loopback_port():
    """A free port for the coordinator of `jax.distributed`."""
    # Gloo, which carries the CPU's collectives, listens wherever the host's name points.
    addresses = [found[4][0] for found in socket.getaddrinfo(socket.gethostname(), None)]
    if not all(ipaddress.ip_address(address).is_loopback for address in addresses):
        pytest.skip("this host's name does not point at the loopback address")
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]
