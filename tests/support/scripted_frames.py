"""Frame sequences and sources for the tests of `Watch`."""

import itertools
import time

import cv2
import numpy as np
from helpers import render_frame

from fvedge.runtime import Watch
from fvedge.runtime.source import FrameSource, Tick

FRAME_RATE = 30
BLACK_FRAME = np.zeros((480, 640), np.uint8)
# Finger seeds. The `recognizer` fixture enrolls the first two.
ADA, BOB, NEW_FINGER, IMPOSTOR, OTHER_IMPOSTOR = 1, 2, 3, 100, 101


class ScriptedSource(FrameSource):
    """Yields frames with timestamps at `FRAME_RATE`. A None frame simulates a disconnected camera."""

    fault = "disconnected"

    def __init__(self, frames, frame_age_s=0):
        self.frames = frames
        self.frame_age_s = frame_age_s

    def ticks(self):
        for index, frame in enumerate(self.frames):
            yield Tick(frame, index / FRAME_RATE, time.monotonic() - self.frame_age_s)


def render_empty_frames(frame_count):
    return [render_frame(None)] * frame_count


def render_presentation(finger_seed, capture_seed=9, frame_count=15):
    return [render_frame(finger_seed, capture_seed)] * frame_count + render_empty_frames(4)


def render_presentations(*finger_seeds):
    return [frame for finger_seed in finger_seeds for frame in render_presentation(finger_seed)]


def get_outcomes(recognizer, frames, **options):
    """Return the person of each acceptance and the reason of each rejection."""
    return [decision.person or decision.reason for decision in recognizer.watch(ScriptedSource(frames), **options)]


def get_prompts(recognizer, frames):
    return [observation.prompt for observation in Watch(recognizer).follow(ScriptedSource(frames))]


def get_decided_people(watch, frames):
    return [observation.decision.person for observation in watch.follow(ScriptedSource(frames)) if observation.event]


def get_state_sequence(watch, frames):
    return [state for state, _ in itertools.groupby(watch.state for _ in watch.follow(ScriptedSource(frames)))]


def add_noise(frames, seed=0):
    """Return the frames with independent sensor noise."""
    rng = np.random.default_rng(seed)
    return [cv2.add(frame, rng.integers(0, 4, frame.shape, np.uint8)) for frame in frames]


def feed_frames(watch, frames, start_time=0):
    """Pass the frames to `process_frame`, and return the outcomes like `get_outcomes`."""
    observations = (watch.process_frame(frame, start_time + index / FRAME_RATE) for index, frame in enumerate(frames))
    return [item.decision.person or item.decision.reason for item in observations if item.decision is not None]
