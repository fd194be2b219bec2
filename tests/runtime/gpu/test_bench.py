import pytest

from bench import gpu


@pytest.mark.split
def test_the_gpu_command_runs_at_toy_size(monkeypatch, capfd):
    monkeypatch.setattr("sys.argv", ["gpu", "--virtual"])
    assert gpu.main() == 0
    output = capfd.readouterr().out
    for finding in (
        "| 2 |",
        "PCIe limit",
        "% hits",
        "own time",
        "whole layers",
        "experts on the CPU",
        "accelerate",
    ):
        assert finding in output
