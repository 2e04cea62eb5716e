import sys

from fvedge.runtime.utils import progress


def test_track_progress_is_silent_before_delay(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_S", 3600)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert list(progress.track_progress(range(5), "Counting", "number")) == [0, 1, 2, 3, 4]
    assert capsys.readouterr().err == ""


def test_track_progress_shows_bar_after_delay(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_S", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert list(progress.track_progress(range(5), "Counting", "number")) == [0, 1, 2, 3, 4]
    assert "1/5" in capsys.readouterr().err


def test_progress_is_silent_when_redirected(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_S", -1)
    assert list(progress.track_progress(range(5), "Counting", "number")) == [0, 1, 2, 3, 4]
    with progress.show_elapsed_time("Waiting"), progress.create_progress_bar("Counting", "number", 5) as bar:
        bar.update()
    assert capsys.readouterr().err == ""
