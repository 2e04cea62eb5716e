import shutil
from collections import Counter

import pytest
from gallery_helpers import execute_sql, read_all_files
from helpers import render_enrollment_frames, render_frame

from fvedge.evaluation.benchmark.distractors import add_distractors
from fvedge.runtime import EnrollmentRejectedError, Gallery, Reason, Recognizer
from fvedge.runtime.enrollment import loaded_fingers, startup_cache
from fvedge.runtime.extraction import compute_mean_embedding
from fvedge.runtime.gallery import Cipher, store
from fvedge.runtime.matching import Calibration, Matcher
from fvedge.runtime.matching.calibration import ImpostorComparison

FINGER_COUNT = 16  # The calibration uses the oldest 16 fingers of 16 to 19, and the oldest 14 of 15.


def lower_thresholds(monkeypatch):
    monkeypatch.setattr(loaded_fingers, "MIN_CACHED_FINGER_COUNT", 8)
    monkeypatch.setattr(loaded_fingers, "_CALIBRATION_COUNT_BITS", 3)
    monkeypatch.setattr(loaded_fingers, "_BATCH_SIZE", 5)
    monkeypatch.setattr(store, "MAX_DIRECTORY_LAG", 8)


@pytest.fixture(scope="module")
def cached_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("cached")
    with Recognizer(home) as recognizer:
        recognizer.enroll("ada", render_enrollment_frames(1))
        recognizer.enroll("bob", render_enrollment_frames(2))
        templates = list(map(recognizer.extract, render_enrollment_frames(2)))
        add_distractors(recognizer.gallery, [templates], FINGER_COUNT)
    with pytest.MonkeyPatch.context() as monkeypatch:
        lower_thresholds(monkeypatch)
        decide(home, "ada")
    return home


@pytest.fixture
def home(cached_home, tmp_path, monkeypatch):
    lower_thresholds(monkeypatch)
    return shutil.copytree(cached_home, tmp_path / "home")


@pytest.fixture
def counts(monkeypatch):
    """The number of decrypted rows of each kind, and of calibration fits."""
    counts, decrypt, fit_calibration = Counter(), Cipher.decrypt, Matcher.fit_calibration

    def count_decryption(cipher, ciphertext, associated_data):
        counts[associated_data.split()[0]] += 1
        return decrypt(cipher, ciphertext, associated_data)

    monkeypatch.setattr(Cipher, "decrypt", count_decryption)
    monkeypatch.setattr(Matcher, "fit_calibration", lambda matcher: counts.update(["fit"]) or fit_calibration(matcher))
    return counts


def decide(home, name=None, seed=1, preload=False):
    """Return the decision of a new recognizer, and the baselines that it has passed to PAD."""
    baselines = []
    with Recognizer(home, preload=preload) as recognizer:
        recognizer.pad_detectors.append(lambda item: not baselines.append((item.sensor_baseline, item.sensor_spread)))
        return recognizer.match_probe(render_frame(seed), who=name), baselines


def decide_without_cache(home, name=None, seed=1):
    copy = shutil.copytree(home, home.with_name("copy"), dirs_exist_ok=True)
    execute_sql(copy, "DROP TABLE cache")
    return decide(copy, name, seed, preload=True)


def enroll(home, name, seed):
    with Recognizer(home, preload=False) as recognizer:
        return recognizer.enroll(name, render_enrollment_frames(seed))


@pytest.mark.parametrize(("name", "seed"), [("ada", 1), (None, 1), (None, 9)])
def test_cached_decision_equals_that_from_all_templates(home, monkeypatch, name, seed):
    result = decide(home, name, seed)
    assert result[0].person == ("ada" if seed == 1 else None)
    monkeypatch.undo()
    assert result == decide(home, name, seed, preload=True)


def test_verify_reads_one_person(home, counts):
    assert decide(home, "ada")[0].accepted
    assert [counts[kind] for kind in ("record", "templates", "cache", "fit")] == [2, 1, 2, 0]


def test_identify_reads_summaries_and_candidates_only(home, counts):
    assert decide(home)[0].person == "ada"
    assert [counts[kind] for kind in ("record", "templates", "cache", "fit")] == [2, 1, FINGER_COUNT + 2, 0]


def test_preloaded_recognizer_reads_nothing_in_first_decision(home, counts):
    with Recognizer(home) as recognizer:
        assert counts["fit"] == 0
        counts.clear()
        assert [recognizer.identify(render_frame(seed)).person for seed in (1, 9)] == ["ada", None]
    assert not counts


def test_enrollment_keeps_cache_valid(home, counts):
    enroll(home, "cy", 3)
    counts.clear()
    result = decide(home, "cy", 3)
    assert (result[0].person, counts["templates"], counts["fit"]) == ("cy", 1, 0)
    assert result == decide_without_cache(home, "cy", 3)


def test_enrollment_detects_duplicate_of_cached_finger(home):
    with pytest.raises(EnrollmentRejectedError, match="already enrolled as ada's"):
        enroll(home, "cy", 1)


@pytest.mark.parametrize(
    "statement",
    [
        "DROP TABLE cache",
        "UPDATE cache SET sealed = zeroblob(100)",
        "UPDATE cache SET sealed = (SELECT sealed FROM cache ORDER BY id DESC LIMIT 1)",
    ],
)
def test_missing_or_corrupt_cache_is_rebuilt(home, counts, statement):
    expected = decide(home, "ada")
    execute_sql(home, statement)
    assert decide(home, "ada") == expected
    counts.clear()
    assert decide(home)[0].person == "ada"
    assert [counts[kind] for kind in ("record", "templates", "fit")] == [2, 1, 0]


def test_cache_of_other_code_is_rebuilt(home, counts, monkeypatch):
    monkeypatch.setattr(startup_cache, "compute_code_digest", lambda *_: "other")
    assert decide(home, "ada")[0].accepted
    assert counts["fit"] == 1


def test_replayed_cache_does_not_undo_removal(home):
    execute_sql(home, "CREATE TABLE old_cache AS SELECT * FROM cache")
    with Gallery(home, preload=False) as gallery:
        gallery.remove("ada")
    execute_sql(home, "INSERT OR REPLACE INTO cache SELECT * FROM old_cache")
    assert decide(home, "bob", 2) == decide_without_cache(home, "bob", 2)
    assert decide(home)[0].reason is Reason.UNKNOWN


def test_removal_erases_cached_values(home):
    with Recognizer(home, preload=False) as recognizer:
        finger_id = recognizer.gallery.fingers("ada")[0].id
        rows = execute_sql(home, "SELECT sealed FROM cache WHERE id IN (?, -2)", finger_id)
        embedding = compute_mean_embedding(list(map(recognizer.extract, render_enrollment_frames(1))))
        assert embedding.astype("<f2").tobytes()[:32] not in read_all_files(home)
        recognizer.remove("ada")
        assert [ciphertext[:32] in read_all_files(home) for (ciphertext,) in rows] == [False, False]


def test_removal_during_loading_is_not_cached(home, monkeypatch):
    execute_sql(home, "DROP TABLE cache")
    flush_values = startup_cache.StartupCache.flush_values
    with Gallery(home) as gallery:

        def remove_then_flush(cache):
            if "ada" in gallery:
                gallery.remove("ada")
            flush_values(cache)

        monkeypatch.setattr(startup_cache.StartupCache, "flush_values", remove_then_flush)
        Recognizer(home).close()
        assert execute_sql(home, "SELECT id FROM cache") == sorted((finger.id,) for finger in gallery.fingers())


def test_backup_has_no_cache(home, tmp_path):
    with Gallery(home, preload=False) as gallery:
        gallery.backup(tmp_path / "backup", "a passphrase")
    assert b"CREATE TABLE cache" in read_all_files(home)
    assert b"CREATE TABLE cache" not in (tmp_path / "backup").read_bytes()


def test_model_change_erases_cache(home, other_model):
    with Gallery(home, preload=False) as gallery:
        gallery.use_model(other_model, force=True)
    assert b"CREATE TABLE cache" not in read_all_files(home)


def test_busy_database_does_not_block_decision(home):
    execute_sql(home, "DROP TABLE cache")
    with Gallery(home) as gallery, gallery.transaction():
        assert decide(home, "ada")[0].accepted
    assert not execute_sql(home, "SELECT 1 FROM sqlite_master WHERE name = 'cache'")


def test_recognizer_without_preload_sees_other_connection(home):
    with Recognizer(home, preload=False) as recognizer, Gallery(home) as gallery:
        assert recognizer.verify("ada", render_frame(1))
        gallery.suspend("ada")
        assert recognizer.verify("ada", render_frame(1)).reason is Reason.SUSPENDED
        assert recognizer.identify(render_frame(9)).reason is Reason.UNKNOWN
        gallery.remove("bob")
        assert recognizer.identify(render_frame(2)).reason is Reason.UNKNOWN
        assert len(recognizer._cache.fingers.matcher) == FINGER_COUNT - 1


@pytest.mark.parametrize("name", ["ada", None])
def test_corrupt_templates_of_cached_finger_are_extracted_again(home, caplog, name):
    with Gallery(home) as gallery:
        execute_sql(home, "UPDATE templates SET sealed = zeroblob(100) WHERE finger = ?", gallery.fingers("ada")[0].id)
    assert decide(home, name)[0].person == "ada"
    assert caplog.text.count("The templates of ada's finger 1") == 1


def test_calibration_serialization_is_lossless():
    comparisons = [
        ImpostorComparison(0.1 + index**2 / 70_001, (str(index), "0"), (index, 2**63 - 1)) for index in range(1, 121)
    ]
    calibration = Calibration(comparisons[:60], comparisons[60:], 500)
    restored = Calibration.from_bytes(calibration.to_bytes())
    for excluded_person in (None, "100"):
        assert restored.compute_score(0.5, excluded_person) == calibration.compute_score(0.5, excluded_person)
