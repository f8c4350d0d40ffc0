import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hccl
import pytest
import torch
from hccl import _build
from ranks import CHECKOUT, PATIENCE, python

SCRIPTS = Path(sysconfig.get_path("scripts"))


def test_the_package_is_installed_and_uses_its_own_library():
    package = Path(hccl.__file__).parent
    assert package != CHECKOUT / "python" / "hccl"
    script = """if True:
        import torch.distributed as dist
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
        print(open("/proc/self/maps").read())"""
    loaded = {line.split(None, 5)[-1] for line in python("-c", script).stdout.splitlines() if line}
    assert {path for path in loaded if "libhccl" in path} == {
        str((package / "lib" / "libhccl.so").resolve())
    }


@pytest.mark.parametrize("theirs_comes", ["first", "later"])
def test_another_plugin_keeps_the_name(theirs_comes, tmp_path):
    if theirs_comes == "later":
        (tmp_path / "torch_npu.py").touch()
    script = f"""if True:
        import torch.distributed as dist
        def register():
            assert "hccl" not in dist.Backend.backend_list
            dist.Backend.register_backend("hccl", print, devices=["cpu"])
        if "{theirs_comes}" == "first": register()
        import hccl
        if "{theirs_comes}" == "later": register()
        assert dist.Backend._plugins["HCCL"].creator_fn is print
        dist.init_process_group("open_hccl", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()"""
    python("-c", script, PYTHONPATH=str(tmp_path), TORCH_DEVICE_BACKEND_AUTOLOAD="0")


@pytest.fixture
def other_torch(monkeypatch, tmp_path):
    """Makes PyTorch look like a version for which nothing has been compiled."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "a cache"))
    return lambda version: monkeypatch.setattr(torch, "__version__", version)


def use_compiler(monkeypatch, folder, commands):
    script = folder / "compiler"
    script.write_text(f"#!/bin/sh\n{commands}\n")
    script.chmod(0o755)
    monkeypatch.setenv("CXX", shlex.quote(str(script)))


def test_an_old_torch_gets_the_remedy(other_torch):
    other_torch("2.9.1+cpu")
    with pytest.raises(RuntimeError, match=r'2\.9\.1\+cpu.*pip install "torch>=2\.11"'):
        _build.find_or_build()


def test_a_new_torch_that_does_not_compile_gets_the_remedy(other_torch, monkeypatch, tmp_path):
    other_torch("3.0.0a0+git1234")
    use_compiler(monkeypatch, tmp_path, "echo 'error: no such method' >&2; exit 1")
    with pytest.raises(RuntimeError, match=r"(?s)3\.0\.0.*Upgrade hccl.*no such method"):
        _build.find_or_build()
    assert not list(tmp_path.glob("**/*.so"))


def test_a_missing_compiler_gets_the_remedy(other_torch, monkeypatch):
    other_torch("2.12.99")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"Install g\+\+"):
        _build.find_or_build()


def test_an_unusable_cache_gets_the_remedy(other_torch, tmp_path):
    other_torch("2.12.99")
    (tmp_path / "a cache").touch()
    with pytest.raises(RuntimeError, match="Set TORCH_EXTENSIONS_DIR"):
        _build.find_or_build()


def test_ranks_compile_once_for_each_torch(other_torch, monkeypatch, tmp_path):
    log = tmp_path / "log"
    commands = (
        f'echo >> "{log}"; while [ "$1" != -o ]; do shift; done; sleep 0.3; echo whole > "$2"'
    )
    use_compiler(monkeypatch, tmp_path, commands)
    for runs, version in enumerate(["2.12.98", "2.12.99"], start=1):
        other_torch(version)
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda _: _build.find_or_build().read_text(), range(4)))
        assert found == ["whole\n"] * 4
        assert len(log.read_text()) == runs


@pytest.mark.skipif(shutil.which("nm") is None, reason="nm is not installed")
def test_the_extension_uses_only_the_public_interface():
    listing = subprocess.check_output(["nm", "-Du", os.fspath(_build.find_or_build())], text=True)
    needed = [symbol for symbol in listing.split() if "hccl" in symbol]
    header = "".join(each.read_text() for each in Path(hccl.__file__).parent.glob("include/*/*.h"))
    assert needed and all(f" {symbol.split('@')[0]}(" in header for symbol in needed)


def command(name, *arguments, **variables):
    """Runs an installed command with no variables but the given ones."""
    return subprocess.run(
        [SCRIPTS / name, *arguments],
        env={"HCCL_SOCKET_IFNAME": "lo", **variables},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


@pytest.mark.parametrize("path", [os.defpath, str(SCRIPTS)], ids=["not activated", "activated"])
def test_the_commands_run_a_benchmark(path):
    benchmark = ["hccl-perf", "allreduce", "-b", "8", "-e", "8"]
    result = command("hccl", "run", "-n", "2", *benchmark, PATH=path)
    assert result.returncode == 0 and "busbw" in result.stdout, result


def test_the_commands_plan_and_examine():
    plan = command("hccl", "plan", "allreduce", "-n", "4", "--format", "json")
    assert plan.returncode == 0 and json.loads(plan.stdout), plan
    # Its exit status depends on the machine.
    assert json.loads(command("hccl", "doctor", "--json").stdout)


@pytest.mark.parametrize("name", ["hccl", "hccl-perf"])
def test_a_command_loads_its_own_library_and_not_torch(name, tmp_path):
    for other in ("libhccl.so", "libhccl.so.0"):
        (tmp_path / other).write_text("another vendor's")
    traces = {"LD_DEBUG": "files", "PYTHONPROFILEIMPORTTIME": "1"}
    result = command(name, "--help", LD_LIBRARY_PATH=str(tmp_path), **traces)
    assert result.returncode == 0, result
    loaded = {Path(path).resolve() for path in re.findall(r"init: (.*libhccl.*)", result.stderr)}
    assert loaded == {(Path(hccl.__file__).parent / "lib" / "libhccl.so").resolve()}
    imported = re.findall(r"import time:.*\| +(\w+)", result.stderr)
    assert "_hccl_commands" in imported and "torch" not in imported


def test_a_command_passes_on_the_exit_status():
    assert command("hccl", "run", "-n", "1", "sh", "-c", "exit 7").returncode == 7


def test_ranks_do_not_inherit_the_signals_that_python_ignores():
    result = command("hccl", "run", "-n", "1", "grep", "SigIgn", "/proc/self/status")
    ignored = int(result.stdout.split()[-1], 16)
    assert not ignored & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_command_stops_the_ranks(number):
    rank = f"""if True:
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("ready", flush=True)
        print(signal.sigtimedwait([signal.SIGTERM], {PATIENCE}) and "stopped")"""
    launcher = [SCRIPTS / "hccl", "run", "-n", "1", sys.executable, "-c", rank]
    with subprocess.Popen(launcher, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "ready\n"
        job.send_signal(number)
        assert job.stdout.read() == "stopped\n"
    assert job.returncode == -number


def test_the_comparison_with_mpi_says_what_it_lacks():
    has_mpi = (Path(hccl.__file__).parent / "lib" / "libhccl-perf-mpi.so").exists()
    result = command("hccl", "run", "-n", "1", "hccl-perf", "allreduce", "--compare", "mpi")
    assert result.returncode != 0
    assert ("mpirun -np" if has_mpi else "install MPI") in result.stderr
