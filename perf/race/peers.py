"""Lists the other libraries with their fastest settings, and runs hccl-perf beside one."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cases import Case

SOURCES = Path(__file__).resolve().parents[2]
MODULE = "libhccl-perf-mpi.so"
LONGEST_RUN_S = 300

# Gives the words that start a case's ranks, or None for a case that the peer is left out of.
Launcher = Callable[[Case], list[str] | None]


@dataclass(frozen=True)
class Folders:
    build: Path  # hccl's.
    peers: Path
    work: Path  # For the peers' modules and the results.


@dataclass(frozen=True)
class Module:
    """What hccl-perf loads as its MPI, in place of the build's own module."""

    name: str
    source: str
    installation: str | None = None  # A folder of the peers, or None for the system's MPI.
    libraries: Sequence[str] = ()


GLOO = Module("gloo", "race/gloo.cc", libraries=["gloo"])


@dataclass(frozen=True)
class Peer:
    name: str
    launcher: Launcher
    module: Module | None = None
    collectives: Sequence[str] | None = None  # All, if None.
    least_bytes: int = 0
    is_slow: bool = False  # It starts with few sizes, and gets more only if it proves close.
    environment: Mapping[str, str] = field(default_factory=dict)

    def runs(self, case: Case) -> bool:
        has_collective = self.collectives is None or case.collective in self.collectives
        return has_collective and self.launcher(case) is not None


def _cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def _is_crowded(case: Case) -> bool:
    return case.ranks > len(_cpus())


def _uncrowded(launcher: Launcher) -> Launcher:
    return lambda case: None if _is_crowded(case) else launcher(case)


def _open_mpi(mpirun: str, shared: str, tcp: str | None = None) -> Launcher:
    def launch(case: Case) -> list[str] | None:
        transport = tcp if case.tcp else shared
        if transport is None:
            return None
        yielding = "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
        placement = yielding if _is_crowded(case) else "--bind-to core"
        return [mpirun, *f"--allow-run-as-root -n {case.ranks} {placement} {transport}".split()]

    return launch


def _hydra(installation: Path, pinned: str, yielding: str = "") -> Launcher:
    def launch(case: Case) -> list[str] | None:
        words = f"-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1 -n {case.ranks} "
        words += yielding if _is_crowded(case) else pinned
        return None if case.tcp else [str(installation / "bin/mpiexec.hydra"), *words.split()]

    return launch


def other_libraries(folders: Folders) -> list[Peer]:
    tcp = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
    ucc = (
        "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca coll_ucc_enable 1 "
        "--mca coll_ucc_priority 100 -x UCX_TLS=sm,self "
        # It would log each alltoall in place, which it leaves to Open MPI.
        "-x UCC_LOG_LEVEL=fatal -x UCC_TL_UCP_LOG_LEVEL=fatal"
    )
    control = "--mca oob_tcp_if_include lo "
    vader = control + "--mca pml ob1 --mca btl self,vader"
    five = str(folders.peers / "openmpi/bin/mpirun")
    open_mpi, mpich, intel_mpi = (
        Module(name, "mpi_module.cc", name, ["mpi"]) for name in ("openmpi", "mpich", "intel")
    )
    intel = _hydra(
        folders.peers / "intel",
        f"-genv I_MPI_PIN_PROCESSOR_LIST {','.join(map(str, _cpus()))}",
        "-genv I_MPI_PIN 0 -genv I_MPI_THREAD_YIELD 2 -genv I_MPI_SPIN_COUNT 1",
    )
    intel_settings = {"I_MPI_ROOT": str(folders.peers / "intel"), "I_MPI_FABRICS": "shm"}
    return [
        Peer("Open MPI 4", _open_mpi("mpirun", vader, control + tcp)),
        Peer("Open MPI 5", _open_mpi(five, "--mca pml ob1 --mca btl self,sm", tcp), open_mpi),
        # MPICH never yields its core, and UCC seldom does.
        Peer("UCC", _uncrowded(_open_mpi(five, ucc)), open_mpi),
        Peer("MPICH", _uncrowded(_hydra(folders.peers / "mpich", "-bind-to core")), mpich),
        Peer("Intel MPI", intel, intel_mpi, environment=intel_settings),
        Peer(
            "Intel MPI, tuned",
            _uncrowded(intel),
            intel_mpi,
            ["allreduce"],
            least_bytes=4096,
            environment={**intel_settings, "I_MPI_ADJUST_ALLREDUCE": "8"},
        ),
        Peer(
            "oneCCL",
            intel,
            Module("oneccl", "race/oneccl.cc", "intel", ["mpi", "ccl"]),
            "allreduce allgather reducescatter alltoall alltoallv broadcast reduce sendrecv "
            "barrier".split(),
            # Its worker thread would have no core, so the caller makes the progress.
            environment={
                **intel_settings,
                "CCL_ATL_TRANSPORT": "mpi",
                "CCL_WORKER_OFFLOAD": "0",
                "CCL_KVS_IFACE": "lo",
            },
        ),
        Peer(
            "Gloo",
            _uncrowded(_open_mpi("mpirun", vader)),
            GLOO,
            ["allreduce"],
            is_slow=True,
        ),
    ]


def blocking_calls(folders: Folders) -> Peer:
    hccl = str(folders.build / "bin/hccl")
    return Peer("Blocking call", lambda case: [hccl, "run", "-n", str(case.ranks)])


def _program(folders: Folders, module: Module | None) -> Path:
    prefix = folders.build if module is None else folders.work / "prefixes" / module.name
    return prefix / "bin/hccl-perf"


def install_module(folders: Folders, module: Module) -> Path:
    """hccl-perf looks for its module beside itself, so each module gets a copy of the program."""
    program = _program(folders, module)
    library = program.parents[1] / "lib" / MODULE
    for file in (program, library):
        file.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(_program(folders, None), program)

    source = SOURCES / "perf" / module.source
    compiler = os.environ.get("CXX", "c++") if module.installation else "mpicxx"
    command = [compiler, "-std=c++20", "-O2", "-fPIC", "-shared", str(source), "-o", str(library)]
    command += ["-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", f"-L{folders.build}/lib", "-lhccl"]
    command += [f"-I{SOURCES / folder}" for folder in ("include", "src", "perf")]
    if module.installation:
        home = folders.peers / module.installation
        command += [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    command += [f"-l{name}" for name in module.libraries]

    headers = [*SOURCES.glob("perf/*.h"), *SOURCES.glob("include/hccl/*.h")]
    headers.append(SOURCES / "src/ir/collective.h")
    newest = max(file.stat().st_mtime for file in (source, *headers))
    stamp = library.with_suffix(".command")
    if stamp.exists() and stamp.stat().st_mtime > newest and stamp.read_text() == str(command):
        return program
    subprocess.run(command, check=True)
    stamp.write_text(str(command))
    return program


def run_perf(
    folders: Folders, peer: Peer, case: Case, flags: Sequence[str], file: Path
) -> dict[str, Any]:
    """Returns hccl-perf's report. It fails on any wrong result, of either side."""
    variables = {
        **os.environ,
        # So that no peer pays for page faults in its scratch.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": "4000000000",
        "HCCL_SOCKET_IFNAME": "lo",
        **({"HCCL_TRANSPORT": "tcp"} if case.tcp else {}),
        **peer.environment,
    }
    command = [*(peer.launcher(case) or ()), str(_program(folders, peer.module)), case.collective]
    command += [*case.flags.split(), *flags, "--json", str(file), "--force"]
    command += ["--compare", "blocking" if case.against_blocking else "mpi"]
    with (
        file.with_suffix(".txt").open("w") as log,
        subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as launcher,
    ):
        try:
            status = launcher.wait(LONGEST_RUN_S)
        finally:
            # A launcher that is killed outright would leave its ranks spinning.
            launcher.terminate()
    if status != 0:
        raise subprocess.CalledProcessError(status, command)
    report: dict[str, Any] = json.loads(file.read_text())
    return report
