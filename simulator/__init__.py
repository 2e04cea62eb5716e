"""Synthetic fingers, sensors and frames, for training, tests and the demo."""

from fvedge.simulator.finger import Finger
from fvedge.simulator.fingerprint import Fingerprint
from fvedge.simulator.non_finger import JUNK_KINDS, junk
from fvedge.simulator.print_attack import PrintAttack
from fvedge.simulator.sensor import Capture, Sensor

__all__ = ["JUNK_KINDS", "Capture", "Finger", "Fingerprint", "PrintAttack", "Sensor", "junk"]
