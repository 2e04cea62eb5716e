"""The library's facade: enrollment, 1:N identification and 1:1 verification.

There are two locks. The recognizer's inference lock protects the extractor and the matcher. The gallery's database
lock protects the SQLite connection and the record index. A thread that needs both acquires the inference lock first,
so never call a `Recognizer` method inside a transaction of its own gallery's store.
"""

import dataclasses
import math
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, aclosing
from pathlib import Path

from fvedge.runtime.access import DoorPolicy
from fvedge.runtime.decision import Decision, Reason
from fvedge.runtime.enrollment import (
    MAX_CAPTURES,
    EnrollmentFrames,
    EnrollmentOptions,
    EnrollmentReport,
    EnrollmentRequest,
    FileEnrollmentReport,
    Gallery,
    ImportReport,
    Reference,
    TemplateCache,
    enroll_finger,
    enroll_fingers,
    enroll_image_files,
    load_stored_model,
    merge_gallery,
    select_captures,
)
from fvedge.runtime.errors import FvedgeError, InvalidInputError, ModelError, UnusableFrameError
from fvedge.runtime.extraction import (
    Extractor,
    Outline,
    PadDetector,
    Presentation,
    Probe,
    Stage,
    Template,
    apply_pad_detectors,
    check_model_digest,
    measure_quality,
    passes_print_check,
    record_stage,
)
from fvedge.runtime.gallery import Finger, Key, PathLike, Person, clean_name
from fvedge.runtime.inference import Model
from fvedge.runtime.matching import DEFAULT_FPIR, Match, check_fpir, compare_templates
from fvedge.runtime.presentation import Authorizer, Pause, Watch
from fvedge.runtime.source import FrameSource
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.locks import ProcessBoundLock

ENGINE_CACHE_DIRECTORY = "cache"


class Recognizer:
    """A gallery with its model loaded. It is thread-safe, and inference calls are serialized.

    A frame is an array of shape (height, width) or (height, width, channels): gray, BGR or BGRA, of any bit depth.
    A malformed frame raises `InvalidInputError`, and an inaccessible or corrupt gallery raises `StorageError`.

    >>> with Recognizer("/var/lib/door") as recognizer:
    ...     recognizer.enroll("ada", [frame1, frame2, frame3], finger="right index")
    ...     recognizer.identify(frame4).person
    'ada'

    Args:
        home: The directory in which the gallery is opened or created. None creates an in-memory gallery.
        model: The model of a new gallery, or its path. None uses the gallery's model, or the bundled one.
        backend: "cpu", "cuda" or comma-separated backend names. None selects the fastest available.
        fpir: The target false positive identification rate, in (0, 0.1]. None means 0.001.
        key: The gallery key as bytes, or the path of its file. None uses gallery.key in `home`.
        background_build: Run on the CPU while a TensorRT engine is built.
        door_name: The door's name, which access groups for specific doors require.
        time_zone: The door's IANA time zone, which access groups with a schedule require.
        preload: Load the gallery now, so that no decision is delayed. False suits a process that makes one decision:
            in a large gallery, `verify` then reads little more than that person's fingers.

    Attributes:
        gallery: The people, the log and backups.
        door_policy: Applies suspensions, validity dates and access groups to each match.
        pad_detectors: The presentation attack detectors, initially the built-in one. Append your own: it receives the
            `Presentation` of each finger that matches. A falsy result or an exception denies.

    Raises:
        ModelError: `model` is invalid, or differs from the model of the existing gallery.
        BackendError: A requested backend is unavailable.
        DecryptionError: The key is missing or incorrect.
        ConfigurationError: `time_zone` is unknown.
    """

    def __init__(
        self,
        home: PathLike | None = None,
        *,
        model: Model | PathLike | None = None,
        backend: str | None = None,
        fpir: float | None = None,
        key: Key | None = None,
        background_build: bool = False,
        door_name: str | None = None,
        time_zone: str | None = None,
        preload: bool = True,
    ) -> None:
        self.door_policy = DoorPolicy(door_name, time_zone)
        self.fpir = DEFAULT_FPIR if fpir is None else fpir
        self.pad_detectors: list[PadDetector] = [passes_print_check]
        requested_model = model if model is None or isinstance(model, Model) else Model.load(model)
        with ExitStack() as cleanup:
            self.gallery = cleanup.enter_context(Gallery(home, key=key, model=requested_model, preload=preload))
            if requested_model and requested_model.digest != (stored_digest := self.gallery.model_digest):
                raise ModelError(
                    f"The gallery in {home} uses model {stored_digest[:12]}, got {requested_model.digest[:12]}; "
                    "omit the model, or migrate the gallery with `fvedge gallery use-model`."
                )
            self._store = self.gallery.store
            self._inference_lock = ProcessBoundLock()
            model = requested_model or load_stored_model(self._store)
            engine_directory = self.gallery.home / ENGINE_CACHE_DIRECTORY if self.gallery.home else None
            self._cache = TemplateCache(
                self._store, self._inference_lock, model, backend, engine_directory, background_build, preload
            )
            cleanup.pop_all()

    @property
    def fpir(self) -> float:
        """The target false positive identification rate, independent of the gallery size. It can be assigned."""
        return self._fpir

    @fpir.setter
    def fpir(self, fpir: float) -> None:
        check_fpir(fpir)
        self._fpir = fpir

    @property
    def backend(self) -> str:
        """Name of the backend that currently runs the encoder."""
        return self._cache.extractor.backend

    @property
    def extractor(self) -> Extractor:
        """The extractor of the gallery's model, for benchmarks and diagnostics. It is not thread-safe."""
        return self._cache.extractor

    def identify(self, frame: Array) -> Decision:
        """Search all enrolled fingers (1:N). The decision is not logged.

        Args:
            frame: One capture.

        Returns:
            The decision. A failure to acquire is a rejection, not an error.
        """
        return self.match_probe(frame)

    def verify(self, name: str | Person, frame: Array) -> Decision:
        """Compare a frame with one person's fingers (1:1). The decision is not logged.

        Args:
            name: The claimed identity: a name, or a `Person`.
            frame: One capture.

        Returns:
            The decision. A failure to acquire is a rejection, not an error.

        Raises:
            UnknownPersonError: The person is not enrolled.
        """
        return self.match_probe(frame, who=name if isinstance(name, Person) else clean_name(name))

    def match_probe(
        self,
        probe: Probe | Array,
        *,
        who: str | Person | None = None,
        attempt_count: int = 1,
        earlier_probes: Sequence[Probe] = (),
        excluded_person: Person | None = None,
    ) -> Decision:
        """Run one recognition attempt: synchronize, extract, search, decide, and detect presentation attacks.

        Args:
            probe: A frame, or the result of `create_probe`.
            who: The claimed identity for a verification, or None for an identification.
            attempt_count: The number of attempts among which `fpir` is divided.
            earlier_probes: The probes of the earlier attempts of the same presentation.
            excluded_person: An identification treats this person as not enrolled, to measure the FPIR.

        Returns:
            The decision.

        Raises:
            UnknownPersonError: The person is not enrolled.
        """
        with self._inference_lock:
            self._cache.refresh()
            claimed_person = None if who is None else self._get_person(who)
            self._cache.load_fingers(claimed_person)
            try:
                probe = self._get_current_probe(probe)
            except UnusableFrameError as error:
                return Decision(error.reason)
            match = record_stage(
                Stage.COMPARISON, self._find_best_match(probe.template, claimed_person, excluded_person)
            )
            decision = self._decide_access(match, self._fpir / attempt_count)
            if match is None or decision.reason is Reason.UNKNOWN:
                return _explain_non_match(decision, probe)
            references = self._cache.fingers.matcher.get_templates(match.key)
            sensor = self._cache.fingers.sensor_baseline
            presentation = Presentation((*earlier_probes, probe), references, sensor.get_mean(), sensor.get_spread())
        return apply_pad_detectors(decision, presentation, self.pad_detectors)

    def create_reference(self, frames: Array | Iterable[Array]) -> Reference:
        """Create a reference to store outside the gallery, with the capture checks of `enroll`.

        Args:
            frames: One frame, or 1 to 10 frames of the finger. The first three usable and consistent ones are kept.

        Returns:
            The reference. The gallery is unchanged.

        Raises:
            InvalidInputError: The number of frames is invalid.
            UnusableFrameError: No frame contains a finger of sufficient quality.
            EnrollmentRejectedError: The captures are inconsistent.
        """
        self.refresh()
        captures = select_captures(self._cache, frames)
        assert captures.model_digest is not None
        return Reference.from_templates(captures.templates, captures.model_digest)

    def verify_reference(
        self,
        reference: Reference,
        frame: Array | Probe,
        *,
        attempt_count: int = 1,
        earlier_probes: Sequence[Probe] = (),
    ) -> Decision:
        """Compare a frame with a reference (1:1) at `fpir`, independently of the gallery. The decision is not logged.

        Args:
            reference: The result of `create_reference` or `Reference.from_bytes`.
            frame: One capture, or the result of `create_probe`.
            attempt_count: The number of attempts among which `fpir` is divided.
            earlier_probes: The probes of the earlier attempts of the same presentation.

        Returns:
            The decision, which names no person. A failure to acquire is a rejection, not an error.

        Raises:
            ModelError: The reference is from another model.
        """
        if not isinstance(reference, Reference):
            raise InvalidInputError(
                f"reference must be a Reference, got {type(reference).__name__}; parse bytes with Reference.from_bytes."
            )
        with self._inference_lock:
            self._cache.refresh()
            reference.check_model(self._cache.extractor.model.digest)
            try:
                probe = self._get_current_probe(frame)
            except UnusableFrameError as error:
                return Decision(error.reason)
            decision = reference.verify_probe(probe, self._fpir / attempt_count)
        if not decision:
            return _explain_non_match(decision, probe)
        presentation = Presentation((*earlier_probes, probe), reference.templates)
        return apply_pad_detectors(decision, presentation, self.pad_detectors)

    def create_probe(self, frame: Array, outline: Outline | None = None) -> Probe:
        """Extract the features of a frame once, for a later `match_probe`.

        Args:
            frame: One capture.
            outline: The result of `locate` for this frame, if known.

        Returns:
            The frame with its outline and template.

        Raises:
            UnusableFrameError: The frame contains no finger of sufficient quality.
        """
        with self._inference_lock:
            self._cache.refresh()
            return self._cache.extractor.create_probe(frame, outline)

    def watch(
        self,
        frames: FrameSource | Iterable[Array],
        pause: Pause | None = None,
        *,
        reader_name: str | None = None,
        authorize: Authorizer | None = None,
    ) -> Iterator[Decision]:
        """Identify each finger presentation in a stream of frames.

        Args:
            frames: A `Camera`, another `FrameSource`, or any iterable of frames.
            pause: The lockout policy after consecutive non-matches. None uses the default `Pause()`.
            reader_name: The name of this reader in the event log.
            authorize: Called with each acceptance before it is logged. A falsy result or an exception denies.

        Returns:
            An iterator of one decision per presentation. Each is logged before it is yielded.
        """
        observations = Watch(self, pause, reader_name=reader_name, authorize=authorize).follow(frames)
        return (observation.decision for observation in observations if observation.decision is not None)

    async def watch_async(
        self,
        frames: FrameSource | Iterable[Array],
        pause: Pause | None = None,
        *,
        reader_name: str | None = None,
        authorize: Authorizer | None = None,
    ) -> AsyncGenerator[Decision, None]:
        """Like `watch`, for `async for`. The frames are read and processed on a thread, which also runs `authorize`."""
        watch = Watch(self, pause, reader_name=reader_name, authorize=authorize)
        async with aclosing(watch.follow_async(frames)) as observations:
            async for observation in observations:
                if observation.decision is not None:
                    yield observation.decision

    def enroll(
        self,
        name: str | Person,
        frames: EnrollmentFrames,
        finger: str | None = None,
        *,
        replace: bool = False,
        allow_similar_name: bool = False,
    ) -> Finger:
        """Enroll one finger, and return once it is synced to disk. Each discarded capture logs a warning.

        Args:
            name: The person's name, or a `Person`. A new name creates a person.
            frames: One frame, or 1 to 10 frames of the finger. Three separate placements are recommended. Or a
                `Reference`, which is stored without images.
            finger: A label. With None, the frames replace the person's finger that they match, or are labeled
                "finger N".
            replace: If the label belongs to a different finger, remove that one.
            allow_similar_name: Create a person whose name nearly equals another person's.

        Returns:
            The new record.

        Raises:
            InvalidInputError: The name, the label or the number of frames is invalid.
            UnusableFrameError: No frame contains a finger of sufficient quality.
            ModelError: The reference is from another model.
            UnknownPersonError: The `Person` has been removed.
            LabelConflictError: The label belongs to a different finger, and `replace` is false.
            SimilarNameError: The new name nearly equals another person's, and `allow_similar_name` is false.
            EnrollmentRejectedError: The captures are inconsistent, the finger is enrolled under another name or
                label, or the person already has 20 fingers.
        """
        report = self.enroll_with_report(name, frames, finger, replace=replace, allow_similar_name=allow_similar_name)
        report.log_discarded_captures()
        return report.finger

    def enroll_with_report(
        self,
        name: str | Person,
        frames: EnrollmentFrames,
        finger: str | None = None,
        *,
        replace: bool = False,
        allow_similar_name: bool = False,
    ) -> EnrollmentReport:
        """Like `enroll`, but return the reason for each discarded capture with the record."""
        report = enroll_finger(self._cache, (name, frames, finger), EnrollmentOptions(replace, allow_similar_name))
        self.refresh()
        return report

    def enroll_many(
        self, fingers: Iterable[EnrollmentRequest], options: EnrollmentOptions | None = None
    ) -> list[Finger | FvedgeError]:
        """Enroll fingers in bulk, 100 per transaction.

        Args:
            fingers: A (name, frames, finger) tuple of `enroll` arguments for each finger.
            options: The overridden checks. By default, a name that was removed, or that was enrolled before this
                call with other fingers, is rejected.

        Returns:
            For each tuple, the new record or the error that rejected it.
        """
        results = enroll_fingers(self._cache, fingers, options)
        self.refresh()
        return results

    def enroll_files(
        self,
        image_paths: Mapping[tuple[str, str], Sequence[Path]],
        options: EnrollmentOptions | None = None,
        capture_count: int = MAX_CAPTURES,
    ) -> FileEnrollmentReport:
        """Enroll fingers in bulk from image files. Repeating a call changes nothing.

        Args:
            image_paths: The image files of each (name, finger label).
            options: As for `enroll_many`.
            capture_count: The number of readable images to use per finger.

        Returns:
            The enrolled fingers, and the fingers and files that were skipped.
        """
        report = enroll_image_files(self._cache, image_paths, options, capture_count)
        self.refresh()
        return report

    def import_people(self, other: Gallery) -> ImportReport:
        """Merge another gallery's people, attributes and removals into this one. It is idempotent.

        Args:
            other: The source, such as `Gallery.from_backup(...)`. It may use another model.

        Returns:
            The changes made, the records skipped, and the conflicts.
        """
        report = merge_gallery(self._cache, other.store) if other is not self.gallery else ImportReport()
        self.refresh()
        return report

    def remove(self, name: str | Person, finger: str | Finger | None = None) -> None:
        """Delete a person or one finger, and overwrite the deleted data on disk.

        Args:
            name: The person's name, or a `Person`.
            finger: A finger or its label, or None to delete the person with all fingers.

        Raises:
            UnknownPersonError: The person or the finger is not enrolled.
        """
        self.gallery.remove(name, finger)
        self.refresh()

    def locate(self, frame: Array) -> Outline:
        """Detect the finger in a frame, without running the encoder.

        Args:
            frame: One capture.

        Returns:
            The finger's outline.

        Raises:
            UnusableFrameError: No finger is detected, or it is misplaced or badly exposed.
        """
        with self._inference_lock:
            return self._cache.extractor.locate_finger(frame)

    def extract(self, frame: Array) -> Template:
        """Extract a template with the gallery's model.

        Args:
            frame: One capture.

        Returns:
            A template for `compare`, with its `quality` and `model_digest`.

        Raises:
            UnusableFrameError: The frame contains no finger of sufficient quality.
        """
        probe = self.create_probe(frame)
        quality = measure_quality(probe.frame, probe.outline, probe.template.feature_energy)
        return dataclasses.replace(probe.template, model_digest=probe.model_digest, quality=quality)

    def compare(self, first: Template, second: Template) -> float:
        """Compare two templates of the same model, independently of the gallery.

        Args:
            first: The probe template.
            second: The reference template.

        Returns:
            The 1:1 score, as -log10 of the estimated false match rate. Higher is more similar.

        Raises:
            ModelError: The templates are from different models.
        """
        check_model_digest("second template", second.model_digest, first.model_digest)
        return float(compare_templates(first, [second])[0])

    def refresh(self) -> None:
        """Load pending gallery changes now, so that they do not add to the latency of the next attempt."""
        with self._inference_lock:
            self._cache.refresh()

    def check_backend(self) -> None:
        """Report the failure of a background build.

        Raises:
            BackendError: A backend that was requested by name has failed to initialize.
        """
        self._cache.extractor.pipeline.primary_stage.raise_startup_error()

    def close(self) -> None:
        """Release the backends, and close the gallery. In a forked child, it does nothing."""
        if self._inference_lock.is_inherited:
            return
        with self._inference_lock:
            self._cache.extractor.close()
            self.gallery.close()

    def __enter__(self) -> "Recognizer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_person(self, who: str | Person) -> Person:
        with self._store.lock_index() as index:
            return index.get_person(who)

    def _get_current_probe(self, probe: Probe | Array) -> Probe:
        """Return a probe of the current model, reusing `probe` if possible."""
        if not isinstance(probe, Probe):
            return self._cache.extractor.create_probe(probe)
        extractor = self._cache.extractor
        return probe if probe.model_digest == extractor.model.digest else extractor.create_probe(probe.frame)

    def _find_best_match(
        self, template: Template, claimed_person: Person | None, excluded_person: Person | None
    ) -> Match | None:
        if claimed_person:
            return self._cache.verify_template(template, claimed_person.id)
        return self._cache.identify_template(template, excluded_person.id if excluded_person else None)

    def _decide_access(self, match: Match | None, fpir: float) -> Decision:
        """Apply the score threshold, then the matched person's suspension, validity dates and access groups."""
        if match is None or not math.isfinite(match.score):
            return Decision(Reason.UNKNOWN)
        if not match.meets_threshold(fpir):
            return Decision(Reason.UNKNOWN, score=match.score)
        with self._store.lock_index() as index:
            finger = index.find_finger_by_id(match.key)
            if finger is None:  # Another thread removed it during this attempt.
                return Decision(Reason.UNKNOWN)
            person = index.get_owner(finger)
            denial_reason = self.door_policy.get_denial_reason(person, index)
        decision = Decision(Reason.MATCH, person.name, finger.label, match.score, person.id)
        return decision.deny_access(denial_reason) if denial_reason else decision


def _explain_non_match(decision: Decision, probe: Probe) -> Decision:
    """Replace `Reason.UNKNOWN` with an exposure failure, if the probe has one."""
    if decision.reason is Reason.UNKNOWN and (exposure_failure := probe.find_exposure_failure()):
        return Decision(exposure_failure, score=decision.score)
    return decision
