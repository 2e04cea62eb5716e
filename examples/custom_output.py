"""Run the configured door controller with an additional output: python custom_output.py HOME"""

import sys
from pathlib import Path

from fvedge.service.config import load_config
from fvedge.service.outputs import Message, Output
from fvedge.service.serve import open_door, run_until_signalled


class Turnstile(Output):
    """Prints the commands that a turnstile would receive."""

    name = "turnstile"

    def send(self, message: Message) -> None:
        # Runs on a dedicated thread. For a grant, block for at most message.seconds_left.
        if message.is_grant:
            print(f"One turn for {message.event.person}, card {message.card}.", flush=True)

    def close(self) -> None:
        print("Turnstile locked.", flush=True)


home = Path(sys.argv[1])
with open_door(home, load_config(home), outputs=[Turnstile()]) as door:
    run_until_signalled(door)
