"""jobs/torchrec_training.py trains alike on Gloo and on hccl, and resumes from a checkpoint."""

import itertools
import json
import re
from pathlib import Path

import pytest
from ranks import CHECKOUT, torchrun

JOBS = Path(__file__).parent / "jobs"
SHARDINGS = ["table_wise", "column_wise", "row_wise"]
BATCHES = ["fixed", "per_rank", "per_feature"]

# TorchRec takes a group whose backend is named "custom" for a mock. It then copies local data in
# place of the alltoall of pooled embeddings in the first case, which gives wrong losses silently,
# and in place of those of the input in the second.
SKIPPED_FOR_A_MOCK = ["table_wise/per_feature/sync", "table_wise/fixed/as_compiled"]
# A rank that holds no part of a table asks its ShardedTensor for a device, which is a GPU unless
# the backend has Gloo's name.
WITHOUT_A_LOCAL_SHARD = "table_wise/fixed/eager"
SHORT = [*SKIPPED_FOR_A_MOCK, WITHOUT_A_LOCAL_SHARD]

ALL = [
    *(f"{sharding}/{batches}/eager" for sharding, batches in itertools.product(SHARDINGS, BATCHES)),
    *(f"{sharding}/fixed/as_compiled" for sharding in SHARDINGS),
    *(f"{sharding}/per_feature/sync" for sharding in SHARDINGS),
    "table_wise/per_feature/as_compiled",
]
# Gloo has no allgather of uneven sizes.
NOT_ON_GLOO = "row_wise/per_rank/eager"


def run(way, ranks, folder, train=(), resume=()):
    """Returns each rank's report. The way is "gloo", "replace" or "hccl"."""
    backend = "hccl" if way == "hccl" else "gloo"
    arguments = [folder, backend, "--train", *train, "--resume", *resume]
    variables = {"HCCL_REPLACE": "gloo"} if way == "replace" else {}
    torchrun(ranks, JOBS / "observe.py", JOBS / "torchrec_training.py", *arguments, **variables)
    reports = [json.loads((folder / f"report-{rank}.json").read_text()) for rank in range(ranks)]
    for report in reports:
        assert report["backend"] == backend
        steps = sum(map(len, [*report["whole"].values(), *report["resumed"].values()]))
        if way == "gloo":
            assert set(report["sent"]) == {None}
        else:
            assert None not in report["sent"]
            # In a step, the dense gradients alone are more than this.
            assert sum(report["sent"]) > 1024 * steps
    return reports


def losses(reports, case, part="whole"):
    """Of all ranks, step by step."""
    steps = zip(*(report[part][case] for report in reports), strict=True)
    return [loss for step in steps for loss in step]


def close_to(expected):
    """Sums that are taken in another order differ in their last bits."""
    return pytest.approx(expected, rel=1e-5)


def assert_resumes(case, interrupted, resumed):
    whole, rest = losses(interrupted, case), losses(resumed, case, "resumed")
    assert 0 < len(rest) < len(whole)
    assert rest == close_to(whole[-len(rest) :]), case


@pytest.fixture(scope="module")
def short_on_gloo(tmp_path_factory):
    return run("gloo", 2, tmp_path_factory.mktemp("gloo"), SHORT)


@pytest.fixture(scope="module", params=["replace", "hccl"])
def short_on_hccl(request, tmp_path_factory):
    return run(request.param, 2, tmp_path_factory.mktemp("hccl"), SHORT, [WITHOUT_A_LOCAL_SHARD])


def test_no_alltoall_is_skipped(short_on_gloo, short_on_hccl):
    for case in SHORT:
        # A sum of two terms is the same in either order.
        assert losses(short_on_hccl, case) == losses(short_on_gloo, case), case


def test_a_rank_without_a_shard_loads_a_checkpoint(short_on_hccl):
    assert_resumes(WITHOUT_A_LOCAL_SHARD, short_on_hccl, short_on_hccl)


@pytest.fixture(scope="module")
def all_on_gloo(tmp_path_factory):
    cases = [case for case in ALL if case != NOT_ON_GLOO]
    unsharded = [f"none/{batches}/eager" for batches in BATCHES]
    return run("gloo", 3, tmp_path_factory.mktemp("gloo"), cases + unsharded)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["replace", "hccl"])
def test_each_sharding_trains_and_resumes_in_a_new_job(way, all_on_gloo, tmp_path):
    trained = run(way, 3, tmp_path, train=ALL)
    resumed = run(way, 3, tmp_path, resume=ALL)
    for case in ALL:
        ours, batches = losses(trained, case), case.split("/")[1]
        assert ours == close_to(losses(all_on_gloo, f"none/{batches}/eager")), case
        if case != NOT_ON_GLOO:
            assert ours == close_to(losses(all_on_gloo, case)), case
        assert_resumes(case, trained, resumed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "case"),
    [
        ("replace", "row_wise/fixed/aot_eager"),
        ("hccl", "column_wise/fixed/aot_eager"),
        ("hccl", "table_wise/fixed/inductor"),
    ],
)
def test_compiled_with_its_tables(way, case, short_on_gloo, tmp_path):
    reports = run(way, 2, tmp_path, [case])
    assert all(report["graphs"] > 0 for report in reports)
    assert losses(reports, case) == close_to(losses(short_on_gloo, "table_wise/fixed/eager"))


@pytest.mark.slow
def test_the_comparison_accounts_for_a_step():
    script = CHECKOUT / "perf/pytorch_torchrec.py"
    output = torchrun(2, script, "--rounds", 1, "--steps", 3).stdout
    rows = re.findall(r"^(.{32}) *([\d.]+) +([\d.]+) ", output, re.MULTILINE)
    for backend in (1, 2):
        times = {row[0].rstrip(): float(row[backend]) for row in rows}
        calls = [time for name, time in times.items() if name.startswith("  all")]
        assert len(calls) > 5
        assert sum(calls) == pytest.approx(times["communication"], abs=1)
        assert 0 < times["communication"] + times["waiting for a late rank"] < times["step"]
    on_gloo, on_hccl = re.findall(r"^loss on \w+: (.*)", output, re.MULTILINE)
    assert on_hccl == on_gloo
