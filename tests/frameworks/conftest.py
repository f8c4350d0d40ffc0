"""These tests share the helpers, the settings and the fixture of tests/python."""

import os
import runpy
import sys
from pathlib import Path

SHARED = Path(__file__).parents[1] / "python"
sys.path.insert(0, str(SHARED))
_extension = runpy.run_path(str(SHARED / "conftest.py"))["_extension"]

os.environ["HF_HUB_OFFLINE"] = "1"
# DeepSpeed runs ninja, which pip has put beside the interpreter.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
