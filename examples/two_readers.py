"""An asyncio application with an entry reader and an exit reader on one recognizer, and an anti-passback rule.

Usage: python two_readers.py DATA_DIRECTORY ENTRY_CAMERA EXIT_CAMERA
"""

import asyncio
import sys

from fvedge.runtime import Camera, Decision, Recognizer

inside_person_ids: set[int | None] = set()


def is_outside(decision: Decision) -> bool:
    """Deny a second entry without an exit. It runs on the reader's thread, before the decision is logged."""
    return decision.person_id not in inside_person_ids


async def run_reader(recognizer: Recognizer, reader_name: str, camera: Camera) -> None:
    """Print each decision of one reader, and track who is inside."""
    is_entry = reader_name == "entry"
    authorize = is_outside if is_entry else None
    async for decision in recognizer.watch_async(camera, reader_name=reader_name, authorize=authorize):
        if decision:
            (inside_person_ids.add if is_entry else inside_person_ids.discard)(decision.person_id)
        print(f"{reader_name}: {decision.person or decision.reason.value}", flush=True)


async def run_readers(data_directory: str, entry_source: str, exit_source: str) -> None:
    """Run both readers until their sources end."""
    with Recognizer(data_directory) as recognizer, Camera(entry_source) as entry, Camera(exit_source) as exit_camera:
        await asyncio.gather(run_reader(recognizer, "entry", entry), run_reader(recognizer, "exit", exit_camera))


asyncio.run(run_readers(*sys.argv[1:]))
