"""Each script in jobs/ gives the losses or tokens of a whole run, and of one from a checkpoint."""

import functools
import json
from pathlib import Path

import pytest
from ranks import torchrun

JOBS = Path(__file__).parent / "jobs"
RANKS = 2
SHORT = "transformers_generation"
SLOW = ["transformers_trainer", "accelerate_loop", "lightning_trainer", "deepspeed_zero"]


def run(job, folder, *backend, **variables):
    """Returns the report of each rank, and the job's stderr."""
    script = JOBS / f"{job}.py"
    stderr = torchrun(RANKS, JOBS / "observe.py", script, folder, *backend, **variables).stderr
    reports = [json.loads((folder / f"report-{rank}.json").read_text()) for rank in range(RANKS)]
    for report in reports:
        whole, resumed = report["whole"], report["resumed"]
        assert 0 < len(resumed) < len(whole)
        assert resumed == whole[-len(resumed) :]
    return reports, stderr


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    @functools.cache
    def reports_of(job):
        reports, _ = run(job, tmp_path_factory.mktemp("gloo"))
        for report in reports:
            assert report["backend"] == "gloo"
            assert set(report["sent"]) == {None}
        return reports

    return reports_of


def assert_hccl_matches(reports, references):
    for report, reference in zip(reports, references, strict=True):
        assert None not in report["sent"]
        assert sum(report["sent"]) > 4096
        # A sum of two terms is the same in either order.
        assert report["whole"] == reference["whole"]


@pytest.mark.parametrize("job", [SHORT, *(pytest.param(j, marks=pytest.mark.slow) for j in SLOW)])
def test_in_place_of_gloo(job, on_gloo, tmp_path):
    reports, stderr = run(job, tmp_path, HCCL_REPLACE="gloo")
    assert_hccl_matches(reports, on_gloo(job))
    assert stderr.count("HCCL_REPLACE") == 1


@pytest.mark.slow
@pytest.mark.parametrize("job", [SHORT, *SLOW])
def test_under_its_own_name(job, on_gloo, tmp_path):
    reports, _ = run(job, tmp_path, "hccl")
    assert_hccl_matches(reports, on_gloo(job))
    assert {report["backend"] for report in reports} == {"hccl"}
