"""A door controller with a simulated camera and synthetic fingers."""

import itertools
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from fvedge.runtime import Pause, Recognizer
from fvedge.runtime.gallery import clean_name, get_name_key
from fvedge.runtime.presentation import GuidedEnrollment
from fvedge.service.door import DoorController
from fvedge.service.outputs import Output
from fvedge.simulator import Finger
from fvedge.simulator.camera import SimulatedCamera

ENROLLED_NAMES = ("Ada", "Grace", "Alan")

_FIRST_CARD_NUMBER = 1001
_FIRST_IMPOSTOR_SEED = 2**32  # Greater than any CRC-32, so no impostor has the seed of a name.
_LOCKOUT_POLICY = Pause(seconds=5)
_POLL_INTERVAL_S = 0.05


class Demo:
    """The state of `fvedge demo`. Each name, enrolled or not, maps to its own synthetic fingers.

    Args:
        home: Data directory, in which `ENROLLED_NAMES` are enrolled.
        outputs: Outputs that receive the events.
        backend: Inference backend. None selects the fastest available.

    Attributes:
        camera: The simulated camera.
        recognizer: The recognizer, which `close` releases.
        door: The door controller. The caller runs it.
    """

    def __init__(self, home: Path, outputs: Iterable[Output] = (), backend: str | None = None) -> None:
        self.home = home
        self.camera = SimulatedCamera()
        self.recognizer = Recognizer(home, backend=backend, background_build=True)
        for card_number, name in enumerate(ENROLLED_NAMES, _FIRST_CARD_NUMBER):
            captures = [self.camera.sensor.capture(_create_finger(name), capture_seed) for capture_seed in range(3)]
            self.recognizer.enroll(name, captures, "right index")
            self.recognizer.gallery.update(name, card=card_number)
        self.door = DoorController(self.recognizer, self.camera, outputs, _LOCKOUT_POLICY)
        self._impostor_seeds = itertools.count(_FIRST_IMPOSTOR_SEED)
        self._added_fingers: dict[GuidedEnrollment, Finger] = {}

    def present_finger(self, name: str | None) -> None:
        """Queue one presentation on the camera, without blocking.

        Args:
            name: The person whose finger is presented, or None for a new impostor. While an existing person is
                being enrolled, a finger that is not yet enrolled is presented.

        Raises:
            InvalidInputError: `name` is not a valid name.
        """
        self.camera.present_finger(Finger(next(self._impostor_seeds)) if name is None else self._select_finger(name))

    def run_script(self, report_status: Callable[[str], None]) -> None:
        """Present two enrolled people, an impostor and a suspended person, while another thread runs `door`.

        Args:
            report_status: Called with a caption before each presentation.
        """

        def run_step(caption: str, name: str | None) -> None:
            report_status(caption)
            self.present_finger(name)
            while not self.camera.is_empty:
                time.sleep(_POLL_INTERVAL_S)

        first_name, second_name, suspended_name = ENROLLED_NAMES
        run_step(f"{first_name} presents her finger.", first_name)
        run_step("An impostor presents a finger.", None)
        run_step(f"{second_name} presents her finger.", second_name)
        self.door.gallery.suspend(suspended_name)
        run_step(f"{suspended_name}, who is suspended, presents his finger.", suspended_name)
        self.door.gallery.resume(suspended_name)

    def close(self) -> None:
        """Release the camera and the recognizer."""
        self.camera.close()
        self.recognizer.close()

    def _select_finger(self, name: str) -> Finger:
        """Return the finger that is being added for `name`, or else the last added one that is still enrolled."""
        gallery, enrollment = self.recognizer.gallery, self.door.enrollment
        if name not in gallery:
            return _create_finger(name)
        person = gallery.person(name)
        if enrollment and enrollment.is_active and enrollment.name == person.name:
            return self._added_fingers.setdefault(enrollment, Finger(next(self._impostor_seeds)))
        finger_ids = {finger.id for finger in gallery.fingers(name)}
        for past_enrollment, finger in reversed(self._added_fingers.copy().items()):
            if past_enrollment.enrolled_finger and past_enrollment.enrolled_finger.id in finger_ids:
                return finger
        return _create_finger(name)


def _create_finger(name: str) -> Finger:
    return Finger(zlib.crc32(get_name_key(clean_name(name)).encode()))
