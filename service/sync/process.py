"""The entry point of the child process that `SyncSupervisor` starts."""

import os
import pickle
import sys
import threading
from typing import NoReturn

from fvedge.runtime.errors import FvedgeError
from fvedge.service.sync.commands import run_agent
from fvedge.service.sync.status import SyncStatus

_NICENESS = 5  # A decision takes precedence for the CPU.


def main() -> NoReturn:
    """Read the arguments from stdin, and print a `SyncStatus` on each line until stdin is closed."""
    home, config, key = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.nice(_NICENESS)
    try:
        run_agent(home, config, key, _print_status)
    except FvedgeError as error:
        _print_status(SyncStatus(error=str(error)))
    sys.exit(2)


def _print_status(status: SyncStatus) -> None:
    print(status.encode_line(), flush=True)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
