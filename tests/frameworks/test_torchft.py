"""Two replicas train under torchft. One is killed, and rejoins."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import assert_equal, eventually

pytestmark = pytest.mark.slow

JOBS = Path(__file__).parent / "jobs"
STEPS = 5


class Job:
    """A lighthouse and its replicas, whose processes end with `stack`."""

    def __init__(self, stack, folder, script, **variables):
        self.stack, self.folder, self.script = stack, folder, script
        self.environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
        lighthouse = self._start("torchft_lighthouse.py", stdout=subprocess.PIPE)
        self.address = f"127.0.0.1:{int(lighthouse.stdout.readline())}"
        self.replicas = {}

    def _start(self, script, *arguments, stdout):
        command = [sys.executable, JOBS / script, *map(str, arguments)]
        process = subprocess.Popen(
            command, env=self.environment, stdin=subprocess.PIPE, stdout=stdout, bufsize=0
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def _status(self):
        with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("GET", "/status")
            return connection.getresponse().read().decode()

    def start(self, *numbers):
        for number in numbers:
            with (self.folder / f"log-{number}").open("w") as log:
                arguments = number, f"http://{self.address}", self.folder
                self.replicas[number] = self._start(self.script, *arguments, stdout=log)
        # A quorum waits for the replicas that the lighthouse knows, so these start in one step.
        eventually(lambda: all(f"replica-{number}" in self._status() for number in numbers))
        for number in numbers:
            self.replicas[number].stdin.write(b"\n")

    def steps(self, number):
        lines = (self.folder / f"log-{number}").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    def await_steps(self, number, replicas):
        """Waits until that replica's last steps were all in a quorum of this size."""

        def done():
            assert self.replicas[number].poll() is None
            return [step["replicas"] for step in self.steps(number)[-STEPS:]] == [replicas] * STEPS

        eventually(done)

    def first_losses(self):
        self.start(0, 1)
        for number in (0, 1):
            self.await_steps(number, replicas=2)
        return [[step["loss"] for step in self.steps(number)[:STEPS]] for number in (0, 1)]


@pytest.fixture(scope="module")
def losses_on_gloo(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        return Job(stack, tmp_path_factory.mktemp("gloo"), "torchft_replica.py").first_losses()


@pytest.mark.parametrize("variables", [{}, {"HCCL_REPLACE": "gloo"}], ids=["subclass", "replace"])
def test_a_killed_replica_rejoins(variables, losses_on_gloo, tmp_path):
    with contextlib.ExitStack() as stack:
        job = Job(stack, tmp_path, "torchft_on_hccl.py", **variables)
        assert job.first_losses() == losses_on_gloo
        job.replicas[1].kill()
        job.await_steps(0, replicas=1)
        job.start(1)
        job.await_steps(1, replicas=2)
        (tmp_path / "stop").touch()
        assert [replica.wait(60) for replica in job.replicas.values()] == [0, 0]
    assert_equal(*(torch.load(tmp_path / f"weights-{number}") for number in (0, 1)))
    for number in (0, 1):
        assert int((tmp_path / f"sent-{number}").read_text()) > 4096 * STEPS
