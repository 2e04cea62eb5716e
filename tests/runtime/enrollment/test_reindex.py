import pytest
from helpers import render_enrollment_frames, render_frame

from fvedge.runtime import Gallery, ModelError, Reason, Recognizer, UnusableFrameError
from fvedge.runtime.enrollment import reindex
from fvedge.runtime.extraction import Extractor
from fvedge.runtime.gallery import changes, encode_frame
from fvedge.runtime.inference import NOT_DEPLOYABLE_KEY


def test_open_recognizer_switches_to_new_model(recognizer, home, other_model):
    with Gallery(home) as other_gallery:
        assert other_gallery.use_model(other_model) == []
    assert recognizer.identify(render_frame(1)).person == "ada"
    assert recognizer.extractor.model.digest == other_model.digest
    assert recognizer.gallery.store.database.query_value("SELECT count(*) FROM templates") == 2


def test_recognizer_rejects_mismatched_model(recognizer, home, other_model):
    with pytest.raises(ModelError, match="use-model"):
        Recognizer(home, model=other_model)


def test_gallery_keeps_initial_model(home, other_model):
    Recognizer(home, model=other_model).close()
    with Recognizer(home) as recognizer:
        assert recognizer.extractor.model.digest == other_model.digest


def test_use_model_requires_force_if_acquisition_fails(recognizer, other_model, monkeypatch):
    def reject_frame(*_):
        raise UnusableFrameError(Reason.NO_FINGER)

    initial_digest = recognizer.gallery.model_digest
    with monkeypatch.context() as patch:
        patch.setattr(Extractor, "extract", reject_frame)
        with pytest.raises(ModelError, match="gallery is unchanged"):
            recognizer.gallery.use_model(other_model)
        assert recognizer.gallery.model_digest == initial_digest
        assert len(recognizer.gallery.use_model(other_model, force=True)) == 2
        recognizer.refresh()
    assert not recognizer.identify(render_frame(1))
    recognizer.gallery.use_model(None)
    assert recognizer.identify(render_frame(1)).person == "ada"


def test_use_model_keeps_concurrent_changes(recognizer, home, other_model, monkeypatch):
    stage_templates = reindex._stage_templates

    def stage_and_modify_gallery(*arguments):
        stage_templates(*arguments)
        if "cy" not in recognizer.gallery:
            recognizer.enroll("cy", render_enrollment_frames(3))
            recognizer.remove("ada")

    monkeypatch.setattr(reindex, "_stage_templates", stage_and_modify_gallery)
    with Gallery(home) as other_gallery:
        other_gallery.use_model(other_model)
    assert [recognizer.identify(render_frame(seed)).person for seed in (1, 2, 3)] == [None, "bob", "cy"]


def test_recognizer_rebuilds_outdated_preprocessing(home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fvedge.runtime.enrollment.gallery.PREPROCESSING_VERSION", 0)
        outdated_gallery = Gallery(home)
    with outdated_gallery, outdated_gallery.store.write_transaction():
        frames = [encode_frame(frame) for frame in render_enrollment_frames(1)]
        changes.add_finger(
            outdated_gallery.store, changes.create_person("ada"), None, frames, [b"incompatible template"]
        )
    with Recognizer(home) as recognizer:
        assert recognizer.identify(render_frame(1)).person == "ada"


def test_gallery_rejects_non_deployable_model(recognizer, tmp_path, other_model, monkeypatch):
    monkeypatch.setitem(other_model.metadata, NOT_DEPLOYABLE_KEY, "1")
    with pytest.raises(ModelError, match="not deployable"):
        Recognizer(tmp_path / "new", model=other_model)
    with pytest.raises(ModelError, match="not deployable"):
        recognizer.gallery.use_model(other_model, force=True)
    assert not (tmp_path / "new").exists()
