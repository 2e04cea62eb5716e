from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from helpers import render_frame

from fvedge.runtime.extraction import ROI_SHAPE, Stage, record_stage, trace_stages, tracing


def test_trace_records_identification_stages_in_order(recognizer):
    with trace_stages() as trace:
        record_stage(Stage.DECISION, recognizer.identify(render_frame(1)))
    assert list(trace.results) == list(Stage)
    assert trace.results[Stage.ROI_EXTRACTION].shape == ROI_SHAPE


def test_trace_sums_durations_of_repeated_stage(monkeypatch):
    monkeypatch.setattr(tracing, "time", SimpleNamespace(perf_counter=iter([0, 1, 3, 7]).__next__))
    with trace_stages() as trace:
        for stage in (Stage.DOWNSCALING, Stage.DETECTION, Stage.DOWNSCALING):
            record_stage(stage, None)
    assert trace.durations_s == {Stage.DOWNSCALING: 5, Stage.DETECTION: 2}


def test_trace_ignores_other_threads_and_later_stages():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # start the thread outside the trace
        with trace_stages() as trace:
            pool.submit(record_stage, Stage.DETECTION, None).result()
    record_stage(Stage.ENCODING, None)
    assert not trace.results
