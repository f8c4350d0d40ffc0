"""Builds mock_runtime.cc, and puts the part of torch.cuda that the tests use on it."""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cc")


def build(mock):
    """Returns the library for this PyTorch and the mock at that path."""
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{torch.__file__}{mock}".encode()).hexdigest()
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR", tempfile.gettempdir()))
    target = folder / f"mock-runtime-{digest[:20]}.so"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        package = Path(torch.__file__).parent
        libraries = (package / "lib" / "libtorch_cpu.so").resolve().parent
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        includes = [package, libraries.parent, toolkit, *toolkit.glob("targets/*")]
        command = ["c++", "-std=c++20", "-fPIC", "-shared", SOURCE, mock, "-o", target]
        command += [f"-isystem{each}/include" for each in includes]
        command += [f"-I{SOURCE.parents[1]}", f"-L{libraries}", "-ltorch_cpu", "-lc10"]
        subprocess.run([*command, f"-Wl,-rpath,{Path(mock).parent}"], check=True)
    return target


def install(library, device):
    driver = ctypes.CDLL(str(library))
    native = torch.ops.mock_runtime
    native.start(device)

    def call(name, *arguments):
        assert getattr(driver, name)(*arguments) == 0, name

    def handle():
        return ctypes.c_void_p(native.current())

    def current_stream(_device=None):
        return torch.Stream(stream_id=native.current(), device_index=device, device_type=1)

    @contextlib.contextmanager
    def stream(chosen):
        before = native.current()
        native.select(chosen.stream_id)
        try:
            yield
        finally:
            native.select(before)

    class Graph:
        def __init__(self):
            self.run = ctypes.c_void_p()

        def replay(self):
            call("cuGraphLaunch", self.run, handle())

    @contextlib.contextmanager
    def graph(into):
        captured = ctypes.c_void_p()
        with stream(torch.Stream("cuda")):
            call("cuStreamBeginCapture_v2", handle(), 0)
            yield
            call("cuStreamEndCapture", handle(), ctypes.byref(captured))
        call("cuGraphInstantiateWithFlags", ctypes.byref(into.run), captured, ctypes.c_uint64(0))

    torch.UntypedStorage.resize_ = lambda storage, size: native.replace(storage._cdata, size)
    torch.accelerator.device_count = lambda: 2
    # DDP has no timer for this device.
    torch.distributed.Logger.set_runtime_stats_and_log = lambda _: None
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        _sleep=native.sleep,
        current_device=lambda: device,
        current_stream=current_stream,
        device_count=lambda: 2,
        get_device_capability=lambda _: (9, 0),
        stream=stream,
        synchronize=lambda: call("cuCtxSynchronize"),
        Stream=lambda **_: torch.Stream("cuda"),
        Event=lambda: torch.Event("cuda"),
        CUDAGraph=Graph,
        graph=graph,
    )
