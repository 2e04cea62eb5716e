"""Marks the grants that an output did not deliver, so that a report does not list them as entries."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fvedge.runtime.gallery.event import Event

MAX_DELIVERY_REPORT_DELAY_S = 10.0  # from a grant to its "undelivered" event, which takes about 3 s at most
UNDELIVERED_REASON = "undelivered"


def mark_undelivered_grants(events: Iterable[Event]) -> Iterator[Event]:
    """Pair each "undelivered" event with the latest earlier grant of its finger that has no error from that output.

    Args:
        events: Events, newest first. To mark every grant before a time, start `MAX_DELIVERY_REPORT_DELAY_S` later.

    Yields:
        The same events. A paired grant has the reason `UNDELIVERED_REASON`, and the errors as its detail.
    """
    reports: list[Event] = []
    for event in events:
        if reports:
            reports = [report for report in reports if report.time - event.time <= MAX_DELIVERY_REPORT_DELAY_S]
        if event.event == "undelivered":
            reports.append(event)
        elif event.event == "granted" and reports:
            reports_by_output = {
                (report.detail or "").partition(":")[0]: report
                for report in reversed(reports)
                if (report.person, report.finger, report.reader) == (event.person, event.finger, event.reader)
            }
            if paired_reports := reports_by_output.values():
                reports = [report for report in reports if report not in paired_reports]
                detail = " ".join(report.detail or "" for report in paired_reports)
                yield replace(event, reason=UNDELIVERED_REASON, detail=detail)
                continue
        yield event
