"""Construction of a door controller from a `Config`."""

import logging
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from fvedge.runtime import Camera, Pause, Recognizer
from fvedge.runtime.gallery import Key
from fvedge.service.config import CameraConfig, Config
from fvedge.service.door import DoorController
from fvedge.service.outputs import Output, open_relay, open_remote_outputs
from fvedge.service.sync import SyncSupervisor

_logger = logging.getLogger(__name__)


def open_camera(config: CameraConfig, *, wait: bool = False) -> Camera:
    """Open the configured frame source, and log each setting that the driver did not apply.

    Args:
        config: The `[camera]` section.
        wait: Whether a live source that cannot be opened is retried in the background, instead of raising.

    Returns:
        The camera. The caller closes it.

    Raises:
        CameraError: The source cannot be opened.
    """
    camera = Camera(
        config.source,
        exposure=config.exposure,
        gain=config.gain,
        resolution=(config.resolution[0], config.resolution[1]) if config.resolution else None,
        pixel_format=config.pixel_format,
        wait=wait,
    )
    for warning in camera.warnings:
        _logger.warning("%s", warning)
    return camera


@contextmanager
def open_door(
    home: Path,
    config: Config,
    *,
    key: Key | None = None,
    model: Path | None = None,
    outputs: Iterable[Output] = (),
    wait_for_camera: bool = True,
) -> Iterator[DoorController]:
    """Open the configured outputs, camera and recognizer, and close them when the block ends.

    Args:
        home: Data directory.
        config: The result of `load_config`.
        key: Gallery key, if it is stored outside `home`.
        model: Path of a model to use instead of the bundled one.
        outputs: Outputs to use in addition to the configured ones.
        wait_for_camera: Whether a live camera that cannot be opened is retried, instead of raising.

    Yields:
        A door controller that is not yet running. Pass it to `run_until_signalled`.

    Raises:
        FvedgeError: An output, a recording, the model or the gallery cannot be opened.
    """
    door_config = config.door
    with ExitStack() as stack:
        # The relay is opened first, so that it is locked before any other step can fail.
        configured_outputs = [stack.enter_context(closing(relay)) for relay in open_relay(config)]
        camera = stack.enter_context(open_camera(config.camera, wait=wait_for_camera))
        recognizer = stack.enter_context(
            Recognizer(
                home,
                model=model,
                backend=door_config.backend,
                fpir=door_config.fpir,
                key=key,
                background_build=True,
                door_name=door_config.name,
                time_zone=door_config.time_zone,
            )
        )
        for output in open_remote_outputs(config, Path(home), recognizer.gallery):
            configured_outputs.append(stack.enter_context(closing(output)))
        recognizer.gallery.log.retention_days = door_config.log_days
        lockout_policy = Pause(door_config.pause_after, door_config.pause_seconds)
        sync = stack.enter_context(closing(SyncSupervisor(Path(home), config, recognizer.gallery, key)))
        yield DoorController(
            recognizer, camera, [*configured_outputs, *outputs], lockout_policy, door_config.reader_name, sync=sync
        )


def run_until_signalled(door: DoorController) -> None:
    """Run a door controller until its source ends, or the process receives SIGINT, SIGTERM or SIGHUP.

    The signal handlers are installed only if this is the main thread.

    Args:
        door: The controller from `open_door`.
    """
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, lambda *_: door.stop())
    door.run()
