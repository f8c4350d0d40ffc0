"""Usage: observe.py SCRIPT FOLDER [BACKEND]

Runs a script that knows nothing of hccl. Then it saves the script's `result`, and for each group
of several ranks the bytes that hccl sent, or None if another backend serves the group.
"""

import json
import runpy
import sys
from pathlib import Path

import torch.distributed as dist


def bytes_sent(group):
    import hccl

    try:
        return hccl.counters(group).bytes_sent
    except dist.DistBackendError:
        return None


del sys.argv[0]
script = runpy.run_path(sys.argv[0], run_name="__main__")
groups = [group for group in dist.distributed_c10d._world.pg_map if group.size() > 1]
report = {**script["result"], "backend": dist.get_backend(), "sent": [*map(bytes_sent, groups)]}
Path(sys.argv[1], f"report-{dist.get_rank()}.json").write_text(json.dumps(report))
dist.barrier()
dist.destroy_process_group()
