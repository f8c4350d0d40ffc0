"""Runs a lighthouse on a free port of loopback, which it prints, until its input ends."""

import sys

from torchft.coordination import LighthouseServer

server = LighthouseServer(
    "127.0.0.1:0", min_replicas=1, join_timeout_ms=30_000, heartbeat_timeout_ms=2000
)
print(server.address().rpartition(":")[2], flush=True)
sys.stdin.read()
