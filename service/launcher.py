"""Entry points of `fvedge serve` and `fvedge demo`: a door controller with JSON Lines output and the web console."""

import tempfile
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from fvedge.service.config import Config
from fvedge.service.console import open_demo_console, open_service_console
from fvedge.service.demo import ENROLLED_NAMES, Demo
from fvedge.service.outputs import JsonLinesOutput
from fvedge.service.serve import open_door, run_until_signalled


def run_service(
    home: Path,
    config: Config,
    *,
    key_file: Path | None,
    model_path: Path | None,
    is_console_required: bool,
    wait_for_camera: bool,
    report_status: Callable[[str], None],
) -> None:
    """Run the service until the frame source ends or a termination signal arrives.

    Args:
        home: Data directory.
        config: The configuration, with command-line overrides applied.
        key_file: Gallery key, if it is stored outside `home`.
        model_path: Model to use instead of the bundled one.
        is_console_required: Whether to start the console even for a recording, and to fail if it cannot listen.
        wait_for_camera: Whether a live camera that cannot be opened is retried, instead of raising.
        report_status: Called with one line when startup is complete.

    Raises:
        FvedgeError: A component cannot be opened.
    """
    with (
        open_door(
            home, config, key=key_file, model=model_path, outputs=[JsonLinesOutput()], wait_for_camera=wait_for_camera
        ) as door,
        open_service_console(door, home, config, is_requested=is_console_required),
    ):
        report_status(f"Service started: {len(door.gallery)} enrolled in {home}, backend {door.recognizer.backend}.")
        run_until_signalled(door)


def run_demo(
    *, port: int | None, backend: str | None, is_interactive: bool, report_status: Callable[[str], None]
) -> None:
    """Run the demo script in a temporary data directory.

    Args:
        port: Console port. None or 0 selects an ephemeral port.
        backend: Inference backend. None selects the fastest available.
        is_interactive: Whether to keep running after the script, until a termination signal arrives.
        report_status: Called with each caption, and with the console's sign-in link.

    Raises:
        FvedgeError: `backend` is unavailable, or the console cannot listen on `port`.
    """
    with (
        tempfile.TemporaryDirectory(prefix="fvedge-demo-") as home,
        closing(Demo(Path(home), [JsonLinesOutput()], backend)) as demo,
        open_demo_console(demo, port) as sign_in_instructions,
    ):

        def run_script() -> None:
            try:
                demo.run_script(report_status)
            finally:
                if is_interactive:
                    report_status(f"\n{sign_in_instructions}\nCtrl-C ends the demo.")
                else:
                    report_status("In a terminal, or with --port, the demo keeps running with its web console.")
                    demo.door.stop()

        report_status(
            f"Enrolled synthetic fingers for {', '.join(ENROLLED_NAMES)}. "
            f"The encoder runs on {demo.recognizer.backend}."
        )
        threading.Thread(target=run_script, daemon=True).start()
        run_until_signalled(demo.door)
