"""The commands that pip installs. Each replaces its process by the package's native program.

This module lies outside the package, because importing the package imports torch.
"""

import os
import signal
import sys


def hccl() -> int:
    return _execute("hccl")


def hccl_perf() -> int:
    return _execute("hccl-perf")


def _execute(name: str) -> int:
    """Returns only on failure, with the exit status that a shell would give."""
    # Python ignores these two, and the program and its ranks would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "hccl", "bin", name)
    try:
        os.execv(program, sys.argv)
    except OSError as error:
        print(f"{name}: cannot run {program}: {error.strerror}; reinstall hccl", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
