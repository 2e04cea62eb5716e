"""Pagination and CSV export of the event log."""

import io
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from fvedge.runtime import Event
from fvedge.runtime.gallery import write_csv
from fvedge.service.console.event_search import EventSearch
from fvedge.service.console.schemas import EventFilter, EventPage, EventPageQuery, EventResponse
from fvedge.service.console.state import AppStateDependency

router = APIRouter(tags=["events"])

MAX_SCANNED_EVENTS = 5000  # a request returns a cursor after scanning this many
_CSV_CHUNK_ROWS = 200


def build_event_response(event: Event) -> EventResponse:
    """Return an event's published JSON, with its time in the device's time zone."""
    local_time = datetime.fromtimestamp(event.time).astimezone().isoformat(timespec="seconds")
    return EventResponse(**event.to_json(), local_time=local_time)


@router.get("/events", operation_id="list_events")
def list_events(state: AppStateDependency, query: Annotated[EventPageQuery, Query()]) -> EventPage:
    """Return a page of events, newest first."""
    read_time = time.time()
    search = EventSearch(state.service, query)
    page: list[EventResponse] = []
    cursor = None
    for scanned_count, event in enumerate(search.scan_events()):
        # Events with equal timestamps must be on one page, because `before` is exclusive.
        if (len(page) >= query.limit or scanned_count >= MAX_SCANNED_EVENTS) and event.time != cursor:
            return EventPage(events=page, next_cursor=cursor, read_time=read_time)
        cursor = event.time
        if search.is_match(event):
            page.append(build_event_response(event))
    return EventPage(events=page, next_cursor=None, read_time=read_time)


@router.get(
    "/events.csv",
    operation_id="export_events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/csv": {}}}},
)
def export_events(state: AppStateDependency, query: Annotated[EventFilter, Query()]) -> StreamingResponse:
    """Stream all matching events as CSV, newest first."""
    return StreamingResponse(
        _generate_csv_chunks(EventSearch(state.service, query)),
        media_type="text/csv",
        headers={"Content-Disposition": 'attachment; filename="door-events.csv"'},
    )


def _generate_csv_chunks(search: EventSearch) -> Iterator[str]:
    header = _format_csv([])
    yield header
    events = search.scan_events()
    while chunk := list(islice(events, _CSV_CHUNK_ROWS)):
        yield _format_csv([event for event in chunk if search.is_match(event)]).removeprefix(header)


def _format_csv(events: list[Event]) -> str:
    buffer = io.StringIO(newline="")
    write_csv(events, buffer)
    return buffer.getvalue()
