"""The door controller: the frame loop, the dispatch of events to outputs, and the health report."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from fvedge.runtime import Event, FvedgeError, Pause, Recognizer, Watch
from fvedge.runtime.gallery import EARLIEST_DATE, Person
from fvedge.runtime.presentation import GuidedEnrollment, Observation
from fvedge.runtime.source import FrameSource
from fvedge.service.outputs import GRANT_LIFETIME_S, Message, Output, OutputWorker, PanelCommand
from fvedge.service.sensor_monitor import SensorMonitor
from fvedge.service.sync import SyncStatus, SyncSupervisor
from fvedge.service.watchdog import Watchdog

STALL_TIMEOUT_S = 5.0
LOG_RETRY_INTERVAL_S = 5.0
LOW_DISK_SPACE_BYTES = 100 * 2**20

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Health:
    """A health report. Each message states a cause and a corrective action, and contains no person's name.

    Attributes:
        problems: Errors that prevent access, and errors of outputs.
        warnings: Conditions that need attention but do not stop the service.
        outputs: The current error of each output, or None, by output name.
        backend: Name of the inference backend.
        frame_count: Number of frames analyzed since the start.
        uptime_s: Time since the controller was created.
        decision_ms: Latency of the last decision, from frame capture to dispatch. None before the first decision.
        sync: The state of the sync and of the other doors, or None if this door is not part of a site.
    """

    problems: list[str]
    warnings: list[str]
    outputs: dict[str, str | None]
    backend: str
    frame_count: int
    uptime_s: float
    decision_ms: float | None
    sync: SyncStatus | None = None

    @property
    def ok(self) -> bool:
        """Whether `problems` is empty."""
        return not self.problems


class DoorController:
    """Makes one access decision for each presentation, and dispatches the events to the outputs.

    One thread calls `run`. All other methods are thread-safe.

    Args:
        recognizer: Matches the frames and owns the gallery. The caller closes it.
        camera: The frame source. The caller closes it.
        outputs: Outputs that receive the events. `run` closes them.
        lockout_policy: Lockout after consecutive unknown fingers. None selects the default.
        reader_name: Name of this reader in its decisions, or None.
        sync: Provides the sync status for the health report. The caller closes it.

    Attributes:
        gallery: The gallery of `recognizer`.
        latest_observation: The result of the most recent frame, or None before the first.
        last_decision: The event of the most recent decision, or None before the first.
    """

    def __init__(
        self,
        recognizer: Recognizer,
        camera: FrameSource,
        outputs: Iterable[Output] = (),
        lockout_policy: Pause | None = None,
        reader_name: str | None = None,
        sync: SyncSupervisor | None = None,
    ) -> None:
        self.recognizer = recognizer
        self.gallery = recognizer.gallery
        self.camera = camera
        self.latest_observation: Observation | None = None
        self.last_decision: Event | None = None
        self._watch = Watch(recognizer, lockout_policy, reader_name=reader_name)
        self._sensor_monitor = SensorMonitor()
        self._sync = sync
        self._watchdog = Watchdog()
        self._output_workers = [OutputWorker(output, self._record_undelivered_grant) for output in outputs]
        self._observation_ready = threading.Condition()
        self._frame_count = 0
        self._start_time = self._last_iteration_time = self._last_log_retry_time = time.monotonic()
        self._decision_latency_ms: float | None = None
        self._decision_listeners: list[Callable[[Event, float], None]] = []
        self._component_errors: dict[str, str | None] = {}
        self._is_stopping = False

    def run(self) -> None:
        """Process frames until the source ends or `stop` is called.

        On return and on any exception, the outputs are closed, which locks them.
        """
        try:
            self._record_event(Event("started"))
            self._watchdog.send_state("READY=1")
            for observation in self._watch.follow(self.camera):
                self._process_observation(observation)
                if self._is_stopping:
                    break
        finally:
            self._is_stopping = True
            self._watchdog.send_state("STOPPING=1")
            if self.enrollment:
                self.enrollment.fail("The service has stopped; restart it.")
            for worker in self._output_workers:
                worker.close()
            self._record_event(Event("stopped"))

    def stop(self) -> None:
        """Make `run` return after the current frame. Safe to call from a signal handler."""
        self._is_stopping = True

    def wait_for_observation(self, timeout_s: float = 1.0) -> Observation | None:
        """Block until the next frame has been processed.

        Args:
            timeout_s: Maximum time to block.

        Returns:
            `latest_observation`, which is unchanged after a timeout.
        """
        with self._observation_ready:
            self._observation_ready.wait(timeout_s)
        return self.latest_observation

    def start_enrollment(
        self,
        who: str | Person,
        finger: str | None = None,
        client: str | None = None,
        *,
        replace: bool = False,
        allow_similar_name: bool = False,
    ) -> GuidedEnrollment:
        """Start a guided enrollment on the camera. No access is granted until it ends and the finger is removed.

        Args:
            who: A person, or a name. A new name creates a person.
            finger: Label of the finger. None selects a default label.
            client: Identifier of the client whose heartbeats keep the enrollment active.
            replace: Allow a different finger to replace the one with the label `finger`.
            allow_similar_name: Allow a new person whose name is a near-duplicate of another's.

        Returns:
            The active enrollment.

        Raises:
            FvedgeError: `who` or `finger` is invalid, or another enrollment is active.
        """
        return self._watch.enroll(who, finger, client, replace=replace, allow_similar_name=allow_similar_name)

    def add_decision_listener(self, listener: Callable[[Event, float], None]) -> None:
        """Call `listener` with each decision's event and latency in seconds. It runs in the frame loop."""
        self._decision_listeners.append(listener)

    def check_card(self, card: int | None) -> None:
        """Check that every output can transmit a card number.

        Args:
            card: The card number. None is always valid.

        Raises:
            InvalidInputError: `card` is out of range for an output's card format.
        """
        if card is not None:
            for worker in self._output_workers:
                worker.output.check_card(card)

    @property
    def enrollment(self) -> GuidedEnrollment | None:
        """The active or most recent guided enrollment."""
        return self._watch.enrollment

    def get_health(self) -> Health:
        """Return the current health report. Acquires no database lock, so a stalled frame loop cannot block it."""
        now = time.monotonic()
        output_errors = [(worker.output.name, worker.error_message) for worker in self._output_workers]
        problems = [self.camera.fault, self._watch.error_message, self._watch.log_error_message]
        if self._is_stopping:
            problems.insert(0, "The service has stopped; restart it.")
        elif now - self._last_iteration_time > STALL_TIMEOUT_S:
            problems.insert(0, f"No frame was processed in the last {STALL_TIMEOUT_S:g} s; restart the service.")
        problems += self.recognizer.door_policy.list_problems(self.gallery.store.index)
        problems += [f"{name}: {error}" for name, error in output_errors if error]
        sync_status = self._sync.get_status() if self._sync else None
        return Health(
            problems=[problem for problem in problems if problem],
            warnings=self._collect_warnings() + (sync_status.get_warnings() if sync_status else []),
            outputs=dict(output_errors) | {name: error for name, error in output_errors if error},  # Names may repeat.
            backend=self.recognizer.backend,
            frame_count=self._frame_count,
            uptime_s=now - self._start_time,
            decision_ms=self._decision_latency_ms,
            sync=sync_status,
        )

    def _collect_warnings(self) -> list[str]:
        warnings = [self._sensor_monitor.warning, *self.camera.warnings]
        if time.localtime().tm_year < EARLIEST_DATE.year:
            warnings.append("The system clock is not set, so people with validity dates are denied; set the clock.")
        with suppress(OSError):
            if self.gallery.home and shutil.disk_usage(self.gallery.home).free < LOW_DISK_SPACE_BYTES:
                warnings.append("The disk is nearly full, and access is denied if logging fails; free disk space.")
        return [warning for warning in warnings if warning]

    def _process_observation(self, observation: Observation) -> None:
        if event := observation.event:
            if not observation.decision:  # A consumer may unlock for any event that names a person.
                event = replace(event, person=None, finger=None, person_id=None)
            capture_time = observation.tick.arrived
            self._dispatch_message(Message(event, observation.card, capture_time + GRANT_LIFETIME_S))
            self.last_decision = observation.event
            if observation.analysis:
                with suppress(FvedgeError):
                    self._sensor_monitor.process_template(observation.analysis.get_probe().template)
            self._decision_latency_ms = 1000 * (time.monotonic() - capture_time)
            for listener in self._decision_listeners:
                listener(observation.event, self._decision_latency_ms / 1000)
        for worker in self._output_workers:
            worker.report_overdue_grants()
            for command in worker.output.read_panel_commands():
                self._dispatch_panel_command(command)
        if observation.analysis:
            self._frame_count += 1
            self._sensor_monitor.process_frame(
                observation.analysis.gray, observation.analysis.time, observation.prompt.has_finger
            )
        self._report_state_change("camera", self.camera.fault, "camera_lost", "camera_back")
        self._report_state_change("sensor", self._sensor_monitor.warning, "sensor_warning", "sensor_clear")
        self._last_iteration_time = now = time.monotonic()
        if self._watch.log_error_message and now - self._last_log_retry_time > LOG_RETRY_INTERVAL_S:
            self._last_log_retry_time = now
            self._record_event(Event("log_back", detail="Denials before this event may be missing."))
        # A gallery that was replaced, or rebuilt by another release, requires a restart: let the watchdog expire.
        if not self._watch.error_message:
            self._watchdog.send_keepalive()
        with self._observation_ready:
            self.latest_observation = observation
            self._observation_ready.notify_all()

    def _report_state_change(self, component: str, error: str | None, error_event: str, recovery_event: str) -> None:
        """Log and dispatch an event if `component` has entered or left the error state."""
        if bool(error) != bool(self._component_errors.get(component)):
            _logger.warning("%s", error or f"The {component} has recovered.")
            event = Event(error_event if error else recovery_event, detail=error)
            self._record_event(event)
            self._dispatch_message(Message(event))
        self._component_errors[component] = error

    def _dispatch_message(self, message: Message) -> None:
        for worker in self._output_workers:
            worker.enqueue_message(message)

    def _dispatch_panel_command(self, command: PanelCommand) -> None:
        for worker in self._output_workers:
            worker.enqueue_panel_command(command)

    def _record_undelivered_grant(self, message: Message, error: str) -> None:
        self._record_event(message.create_undelivered_event(error))

    def _record_event(self, event: Event) -> None:
        try:
            self.gallery.log.record(event)
            self._watch.log_error_message = None
        except FvedgeError as error:
            self._watch.log_error_message = str(error)
