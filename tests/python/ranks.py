"""Starts the processes of a distributed test."""

import subprocess
import sys


def run_ranks(script, device, tmp_path, monkeypatch):
    """The script gets the device, its rank, the number of ranks and a file to meet at. Each must succeed."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    ranks = 1 if device == "cuda" else 2
    commands = (
        [sys.executable, script, device, str(rank), str(ranks), tmp_path / "ranks"] for rank in range(ranks)
    )
    processes = [subprocess.Popen(command) for command in commands]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
