"""Usage: torchft_on_hccl.py NUMBER LIGHTHOUSE FOLDER

Runs torchft_replica.py on a group class for hccl, or with HCCL_REPLACE on torchft's own for Gloo.
Then it saves the bytes that hccl sent in the last quorum.
"""

import os
import sys
from pathlib import Path

import hccl
import torch
import torch.distributed as dist
import torchft
from torchft.process_group import ProcessGroupWrapper
from torchft_replica import TIMEOUT, train


class ProcessGroupHCCL(ProcessGroupWrapper):
    def _create_pg(self, store, rank, world_size):
        group = dist.ProcessGroup(store, rank, world_size)
        backend = hccl.ProcessGroupHCCL(store, rank, world_size, self._timeout)
        group._set_default_backend(group.BackendType.CUSTOM)
        group._register_backend(torch.device("cpu"), group.BackendType.CUSTOM, backend)
        return group

    def getBackendName(self):
        return "torchft-hccl"


group = (torchft.ProcessGroupGloo if "HCCL_REPLACE" in os.environ else ProcessGroupHCCL)(TIMEOUT)
train(group)
Path(sys.argv[3], f"sent-{sys.argv[1]}").write_text(str(hccl.counters(group.parent).bytes_sent))
