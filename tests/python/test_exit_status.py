"""An exit handler learns whether the interpreter exits by an error. No group is needed for that."""

import sys
from importlib.util import find_spec

import pytest
from ranks import python

PROGRAM = """
import atexit, sys, threading
from contextlib import suppress

def start(code=None, monitoring={monitoring}):
    if not monitoring:
        vars(sys).pop("monitoring", None)
    sys.path.append({package!r})
    import _exit
    atexit.register(lambda: print(_exit.is_failing()))
    _exit.note_exit_codes()
    return code

{ending}
"""

ENDINGS = [
    "start()",
    "start(); sys.exit(0)",
    "start(); sys.exit(3)",
    "start(); sys.exit('a reason')",
    "start(); 1 / 0",
    "start()\ntry: sys.exit(3)\nfinally: pass",
    "start()\nwith suppress(SystemExit): sys.exit(3)",
    "start()\nwith suppress(SystemExit): sys.exit(3)\nraise SystemExit(0)",
    "start(); threading.Thread(target=sys.exit, args=(3,)).start()",
    "sys.exit(start(0))",
]
PAST_SYS_EXIT = ["sys.exit(start(3))", "start(); raise SystemExit(3)"]


@pytest.mark.parametrize("monitoring", [False, True])
def test_an_exit_is_failing_if_its_status_is_not_0(monitoring):
    if monitoring and sys.version_info < (3, 12):
        pytest.skip("needs sys.monitoring")
    package = find_spec("hccl").submodule_search_locations[0]
    for ending in ENDINGS + (PAST_SYS_EXIT if monitoring else []):
        program = PROGRAM.format(monitoring=monitoring, package=package, ending=ending)
        result = python("-S", "-c", program, check=False)
        assert result.stdout.strip() == str(result.returncode != 0), (ending, result.stderr)
