"""The torchcomms backend "open_hccl". torchcomms imports this module when it is asked for that.

The backend is C++, because torchcomms gives a Python one neither batches, tags nor the factor of
PREMUL_SUM, and completes its futures only in ``wait()``, which DDP never calls.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import os
import shlex
import urllib.parse
from pathlib import Path

import torch

# A script in this folder finds this module in place of torchcomms, for which torch.distributed
# looks. This line then raises the ImportError that tells it that there is none.
import torchcomms._comms

_SOURCE_VARIABLE = "TORCHCOMMS_SOURCE_DIR"


def _find_source(package: Path) -> Path:
    """Finds the checkout that torchcomms was built from, since it installs no headers."""
    if chosen := os.environ.get(_SOURCE_VARIABLE):
        candidates = [Path(chosen).resolve()]
    else:
        # An editable install lies in the checkout. For another, pip has recorded where that was.
        candidates = [package.parent.parent]
        for installed in importlib.metadata.distributions(name="torchcomms"):
            if record := installed.read_text("direct_url.json"):
                path = urllib.parse.urlparse(json.loads(record)["url"]).path
                candidates.append(Path(urllib.parse.unquote(path)))
    for folder in candidates:
        if (folder / "comms" / "torchcomms" / "TorchCommBackend.hpp").exists():
            return folder
    raise ImportError(
        f"hccl needs the headers of torchcomms, which are not in {candidates[-1]}. "
        f"Set {_SOURCE_VARIABLE} to a checkout of the commit that torchcomms was built from."
    )


def _compile() -> str:
    """Returns the path of the backend's library, which is compiled unless PyTorch has cached it."""
    from torch.utils import cpp_extension

    package = Path(torchcomms.__file__).resolve().parent
    source = _find_source(package)
    adapter = Path(__file__).with_suffix(".cc")
    # Environments share the cache, and must not replace each other's library.
    build = repr((torch.__version__, torch.__file__, package, source, adapter))
    return str(
        cpp_extension.load(
            f"hccl_torchcomms_{hashlib.sha256(build.encode()).hexdigest()[:20]}",
            [str(adapter)],
            extra_cflags=["-std=c++20", "-O1", "-DNDEBUG", "-fvisibility=hidden"],
            extra_include_paths=[str(source)],
            extra_ldflags=[f"-L{shlex.quote(str(package))}", "-ltorchcomms"],
            is_python_module=False,
        )
    )


# Unlike its other ways to register a backend, this one checks the version of the headers.
os.environ["TORCHCOMMS_BACKEND_LIB_PATH_OPEN_HCCL"] = _compile()
