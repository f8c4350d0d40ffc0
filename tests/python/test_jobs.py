import json
import re
from pathlib import Path

import pytest
from ranks import CHECKOUT, python, torchrun

JOBS = Path(__file__).parent / "jobs"


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_training_under_torchrun(ranks):
    passed = torchrun(ranks, JOBS / "training.py").stdout.split()
    assert passed == [
        *("ddp", "sparse_ddp", "power_sgd", "fsdp2"),
        *("tensor_parallel", "compiled", "forked_workers"),
    ]


def test_the_interpreter_exits_cleanly(tmp_path):
    result = python(JOBS / "exits.py", tmp_path)
    codes = json.loads(result.stdout)
    assert codes.pop("one_rank_fails") == [3, 4]
    assert list(codes.values()) == [[0, 0]] * 8, result.stderr
    assert "Traceback" not in result.stderr


def test_only_a_normal_exit_delivers_pending_work(tmp_path):
    result = python(JOBS / "pending_at_exit.py", tmp_path)
    outcomes = json.loads(result.stdout)
    delivered = ["returns", "exits_with_0", "catches_an_exit", "has_callbacks", "forked_returns"]
    expected = {name: [0, "delivered"] for name in delivered}
    expected |= {name: [1, "failed"] for name in ["raises", "forked_raises"]}
    expected |= {name: [3, "failed"] for name in ["exits_with_3", "raises_system_exit"]}
    assert outcomes == expected, result.stderr


def test_the_recommendation_model_learns_alike_on_both_backends():
    def losses(backend):
        run = torchrun(3, CHECKOUT / "examples/dlrm.py", "--backend", backend, "--steps", 60)
        return [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]

    ours = losses("hccl")
    assert ours[-1] < 0.9 * ours[0]
    assert ours == pytest.approx(losses("gloo"), rel=0.01)


def table(output):
    """Each row's times, for Gloo and for hccl."""
    rows = re.findall(r"^(.{32}) *([\d.]+) +([\d.]+) ", output, re.MULTILINE)
    return {name.rstrip(): (float(gloo), float(ours)) for name, gloo, ours in rows}


@pytest.mark.slow
def test_the_times_of_the_model_add_up():
    output = torchrun(2, CHECKOUT / "perf/pytorch_dlrm.py", "--rounds", 1, "--steps", 3).stdout
    rows = table(output)
    parts = [times for name, times in rows.items() if name.startswith(" ")]
    assert len(parts) == 6
    for backend in (0, 1):
        communication = rows["communication"][backend]
        assert sum(part[backend] for part in parts) == pytest.approx(communication, abs=1)
        assert 0 < communication + rows["waiting for a late rank"][backend] < rows["step"][backend]


@pytest.mark.slow
def test_the_comparison_of_collectives_covers_each_form_and_size():
    script = CHECKOUT / "perf/pytorch_collectives.py"
    output = torchrun(2, script, "--rounds", 1, "--bytes", 8, 32).stdout
    assert re.findall(r"^(\d+) ", output, re.MULTILINE) == ["8", "32"] * 11


@pytest.mark.slow
def test_the_gpu_measurements_run_on_the_cpu():
    small = ("--max-bytes", 1 << 16, "--rounds", 1, "--matrix", 64, "--pairs", 6)
    output = torchrun(2, CHECKOUT / "perf/pytorch_gpu.py", "--device", "cpu", *small).stdout
    sizes = re.findall(r"^ +(\d+)(?: +[\d.]+){3}$", output, re.MULTILINE)
    assert sizes == [str(1 << power) for power in range(3, 17)]
    assert len(re.findall(r"^(met|MISSED) ", output, re.MULTILINE)) == 4
    assert "On the CPU, these lines mean nothing" in output


def test_the_gpu_targets_are_judged(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "perf")
    import pytorch_gpu_targets as targets

    # The ranks that tables of the sign test give.
    for count, interval in [(6, (1, 6)), (8, (1, 8)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))]:
        assert targets.median_interval(range(count, 0, -1)) == interval

    by_size = {
        8: {"gloo": [100, 90, 400], "nccl": [20, 20, 20], "hccl": [10, 10, 10]},
        16: {"gloo": [10, 10, 10], "nccl": [9, 9, 90], "hccl": [10, 10, 10]},
    }
    tenfold, gloo, nccl = targets.judge_sizes(by_size)
    assert tenfold.startswith("met") and gloo.startswith("met")
    assert re.fullmatch(r"MISSED .* nccl: at worst 0.90 times as fast, at 16", nccl)
    assert targets.judge_copies([0.1, 0.6, 0.7]).startswith("met")
    assert targets.judge_copies([0.1, 0.59, 0.9]).startswith("MISSED")
    assert targets.judge_product([0.01] * 8 + [0.5]).startswith("met")
    assert re.match("MISSED .* noise", targets.judge_product([0.01] * 7 + [0.03] * 2))
    assert re.fullmatch(r"MISSED .* to \+3.00%", targets.judge_product([0.03] * 9))
