"""Lists the other libraries with their fastest settings, and runs hccl-perf beside one."""

from __future__ import annotations

import enum
import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).resolve().parents[2]
MODULE = "libhccl-perf-mpi.so"
LONGEST_RUN_S = 900


class Setup(enum.Enum):
    TWO_RANKS = enum.auto()
    CROWDED = enum.auto()  # Eight ranks on two cores.
    TCP = enum.auto()


@dataclass(frozen=True)
class Peer:
    name: str
    prefix: str  # The folder that holds a copy of hccl-perf and this library's module.
    launchers: Mapping[Setup, Sequence[str]]
    collectives: Sequence[str] | None = None  # All, if None.
    least_bytes: int = 0
    is_library: bool = True
    environment: Mapping[str, str] = field(default_factory=dict)


def _open_mpi(mpirun: str, shared: str, tcp: str | None) -> dict[Setup, list[str]]:
    start = [mpirun, "--allow-run-as-root"]
    pinned = ["-n", "2", "--bind-to", "core"]
    crowded = "-n 8 --oversubscribe --bind-to none --mca mpi_yield_when_idle 1".split()
    setups = {
        Setup.TWO_RANKS: start + pinned + shared.split(),
        Setup.CROWDED: start + crowded + shared.split(),
    }
    return setups if tcp is None else {**setups, Setup.TCP: start + pinned + tcp.split()}


def all_peers(folder: Path) -> list[Peer]:
    tcp = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
    ucc = (
        "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca coll_ucc_enable 1 "
        "--mca coll_ucc_priority 100 -x UCX_TLS=sm,self "
        # It would log each alltoall in place, which it leaves to Open MPI.
        "-x UCC_LOG_LEVEL=fatal -x UCC_TL_UCP_LOG_LEVEL=fatal"
    )
    control = "--mca oob_tcp_if_include lo "
    system = _open_mpi("mpirun", control + "--mca pml ob1 --mca btl self,vader", control + tcp)
    two_ranks = {Setup.TWO_RANKS: system[Setup.TWO_RANKS]}
    five = str(folder / "peers/openmpi/bin/mpirun")
    local = "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1".split()
    mpich = [str(folder / "peers/mpich/bin/mpiexec.hydra"), *local, "-n", "2", "-bind-to", "core"]
    intel = [str(folder / "peers/intel/bin/mpiexec.hydra"), *local, "-genv", "I_MPI_FABRICS", "shm"]
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    pinned = [*intel, "-n", "2", "-genv", "I_MPI_PIN_PROCESSOR_LIST", cpus]
    yielding = "-n 8 -genv I_MPI_PIN 0 -genv I_MPI_THREAD_YIELD 2 -genv I_MPI_SPIN_COUNT 1".split()
    intel_root = {"I_MPI_ROOT": str(folder / "peers/intel")}
    return [
        Peer("Open MPI 4", "system", system),
        Peer("Open MPI 5", "openmpi", _open_mpi(five, "--mca pml ob1 --mca btl self,sm", tcp)),
        Peer("UCC", "openmpi", {Setup.TWO_RANKS: _open_mpi(five, ucc, None)[Setup.TWO_RANKS]}),
        # MPICH never yields its core, and UCC seldom does.
        Peer("MPICH", "mpich", {Setup.TWO_RANKS: mpich}),
        Peer(
            "Intel MPI",
            "intel",
            {Setup.TWO_RANKS: pinned, Setup.CROWDED: intel + yielding},
            environment=intel_root,
        ),
        Peer(
            "Intel MPI, tuned",
            "intel",
            {Setup.TWO_RANKS: pinned},
            ["allreduce"],
            least_bytes=4096,
            environment={**intel_root, "I_MPI_ADJUST_ALLREDUCE": "8"},
        ),
        Peer("Gloo", "gloo", two_ranks, ["allreduce"]),
        Peer(
            "Bare loop",
            "bare_loop",
            two_ranks,
            ["allreduce", "allgather", "reducescatter", "alltoall"],
            is_library=False,
        ),
    ]


def install_modules(folder: Path) -> None:
    built = folder / "hccl"
    ready = {
        "system": MODULE,
        "gloo": "librace_gloo.so",
        "bare_loop": "librace_bare_loop.so",
    }
    # Intel's package has no headers, and its ABI is MPICH's.
    headers = {"openmpi": "openmpi", "mpich": "mpich", "intel": "mpich"}
    for name in (*ready, *headers):
        prefix = folder / "prefixes" / name
        (prefix / "bin").mkdir(parents=True, exist_ok=True)
        (prefix / "lib").mkdir(exist_ok=True)
        shutil.copy(built / "bin/hccl-perf", prefix / "bin")
        module = prefix / "lib" / MODULE
        if name in ready:
            shutil.copy(built / "lib" / ready[name], module)
            continue
        if module.exists() and module.stat().st_mtime > (built / "lib" / MODULE).stat().st_mtime:
            continue
        library = folder / "peers" / name / "lib"
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-fPIC", "-shared"]
        command += ["-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", f"-I{SOURCES}/include"]
        command += [f"-I{SOURCES}/src", str(SOURCES / "perf/mpi_module.cc")]
        command += [f"-I{folder}/peers/{headers[name]}/include", f"-L{built}/lib", "-lhccl"]
        command += [str(library / "libmpi.so"), f"-Wl,-rpath,{library}", "-o", str(module)]
        subprocess.run(command, check=True)


def run_perf(
    folder: Path, peer: Peer, setup: Setup, arguments: Sequence[str], file: Path
) -> list[dict[str, Any]]:
    """Returns hccl-perf's rows. It fails on any wrong result, of either side."""
    variables = {
        **os.environ,
        # So that no peer pays for page faults in its scratch.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": "4000000000",
        "HCCL_SOCKET_IFNAME": "lo",
        **({"HCCL_TRANSPORT": "tcp"} if setup is Setup.TCP else {}),
        **peer.environment,
    }
    program = folder / "prefixes" / peer.prefix / "bin/hccl-perf"
    command = [*peer.launchers[setup], str(program), *arguments]
    command += ["--compare", "mpi", "--json", str(file), "--force"]
    with file.with_suffix(".txt").open("w") as log:
        subprocess.run(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            timeout=LONGEST_RUN_S,
            check=True,
        )
    rows: list[dict[str, Any]] = json.loads(file.read_text())["results"]
    return rows
