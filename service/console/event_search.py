"""Reads the event log for the console: filters it, and pairs each grant with its delivery errors."""

import heapq
import math
import time
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta

from fvedge.runtime import Event, Gallery, Prompt
from fvedge.runtime.gallery import (
    MAX_DELIVERY_REPORT_DELAY_S,
    Person,
    clean_name,
    get_name_key,
    get_similarity_key,
    mark_undelivered_grants,
)
from fvedge.service.console.logins import normalize_login_name
from fvedge.service.console.schemas import EventFilter
from fvedge.service.door import DoorController

_THROTTLE_INTERVAL_EVENTS = 100
_THROTTLE_TIMEOUT_S = 0.25


class EventSearch:
    """One scan of the log. Events are encrypted, so only the time and the person have an index.

    Args:
        service: The service that owns the log.
        event_filter: The request's conditions.

    Raises:
        InvalidInputError: The person's name is invalid.
        UnknownPersonError: The person's id is not enrolled.
    """

    def __init__(self, service: DoorController, event_filter: EventFilter) -> None:
        self._service = service
        self._filter = event_filter
        self._similarity_key: str | None = None
        self._since, self._before = _get_time_range(event_filter)
        self._streams = self._open_streams(service.gallery)

    def scan_events(self) -> Iterator[Event]:
        """Yield the indexed candidates, newest first. The caller applies `is_match`, so that it can bound the scan."""
        events = heapq.merge(*self._streams, key=lambda event: event.time, reverse=True)
        for event in mark_undelivered_grants(self._throttle_reads(events)):
            if event.time < self._before:
                yield event

    def is_match(self, event: Event) -> bool:
        """Return whether a candidate meets the conditions that have no index."""
        event_types, actor = self._filter.event, self._filter.actor
        if event_types and event.event not in event_types:
            return False
        if actor and not _is_same_actor(event.actor, actor):
            return False
        return self._similarity_key is None or get_similarity_key(event.person or "") == self._similarity_key

    def _open_streams(self, gallery: Gallery) -> list[Iterator[Event]]:
        def open_stream(person: str | Person | None) -> Iterator[Event]:
            return gallery.log.events(
                before=self._before + MAX_DELIVERY_REPORT_DELAY_S, since=self._since, person=person
            )

        if self._filter.person_id is not None:
            return [open_stream(gallery.get_person(self._filter.person_id))]
        if not self._filter.person:
            return [open_stream(None)]
        name = clean_name(self._filter.person)
        people = gallery.find_similar_people(name)
        if people and not any(gallery.was_removed(person.name) for person in people):
            return [open_stream(person) for person in people]
        if people or any(gallery.log.events(1, person=name)):
            return [open_stream(key) for key in {get_name_key(name), *(get_name_key(person.name) for person in people)}]
        self._similarity_key = get_similarity_key(name)  # a removed person's exact name is only in the events
        return [open_stream(None)]

    def _throttle_reads(self, events: Iterable[Event]) -> Iterator[Event]:
        """Pause a scan while a decision is pending, because the scan competes with the frame loop for the GIL."""
        service = self._service
        for event_count, event in enumerate(events, 1):
            if event_count % _THROTTLE_INTERVAL_EVENTS == 0:
                deadline = time.monotonic() + _THROTTLE_TIMEOUT_S
                while (
                    service.latest_observation
                    and service.latest_observation.prompt is Prompt.HOLD
                    and time.monotonic() < deadline
                ):
                    service.wait_for_observation(_THROTTLE_TIMEOUT_S)
            yield event


def _get_time_range(event_filter: EventFilter) -> tuple[float | None, float]:
    """Return the inclusive start and the exclusive end in Unix seconds. Days are in the device's time zone."""
    starts = [] if event_filter.since is None else [event_filter.since]
    ends = [math.inf if event_filter.before is None else event_filter.before]
    if event_filter.first_day:
        starts.append(_get_day_start_timestamp(event_filter.first_day))
    if event_filter.last_day:
        ends.append(_get_day_start_timestamp(event_filter.last_day + timedelta(days=1)))
    return max(starts, default=None), min(ends)


def _get_day_start_timestamp(day: date) -> float:
    return datetime(day.year, day.month, day.day).timestamp()


def _is_same_actor(actor: str | None, query: str) -> bool:
    """Return whether the query matches the actor, or one of its colon-separated components."""
    actor = (actor or "").casefold()
    return normalize_login_name(query) in (actor, *actor.split(":", 1))
