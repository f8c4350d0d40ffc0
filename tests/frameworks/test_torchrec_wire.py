"""hccl.wire around TorchRec's forward pass, and around its backward pass."""

import importlib.util
import json
from pathlib import Path

import pytest
from ranks import torchrun

JOBS = Path(__file__).parent / "jobs"


@pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")
def test_each_pass_takes_its_own_format_and_ids_stay_exact(tmp_path):
    job = [JOBS / "observe.py", JOBS / "torchrec_wire.py", tmp_path]
    torchrun(2, *job, HCCL_REPLACE="gloo", HCCL_TRANSPORT="tcp")
    for rank in range(2):
        cases = json.loads((tmp_path / f"report-{rank}.json").read_text())["cases"]
        assert len(cases) == 6
        for case, report in cases.items():
            # The forward pass also sends lengths and ids.
            for lossy, other, share in [
                ("forward", "backward", 0.65),
                ("backward", "forward", 0.32),
            ]:
                assert 0 < report[lossy][lossy]["error"] < 0.01, case
                assert report[lossy][lossy]["share"] < share, case
                assert report[lossy][other] == {"error": 0, "share": 1}, case
