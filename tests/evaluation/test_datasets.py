import itertools

import pytest

from fvedge.evaluation.datasets import Split, read_dataset, select_test_subjects
from fvedge.runtime.errors import InvalidInputError

# Test id: (layout name, path template). `format_path` defines the fields.
LAYOUTS = {
    "sdumla": ("SDUMLA-HMT", "{subject:03}/{hand}/index_{capture}.bmp"),
    "mmcbnu": ("MMCBNU_6000", "Captured images/{subject:03}/{hand_initial}_Fore/{capture:02}.bmp"),
    "usm": ("FV-USM", "{session}_session/raw_data/{subject:03}_{finger}/{session_capture:02}.jpg"),
    "usm_crops": ("FV-USM", "1st_session/extractedvein/vein{subject:03}_{finger}/{capture:02}.jpg"),
    "utfvp": ("UTFVP", "data/{subject:04}/{subject:04}_{finger}_{capture}_120509-13{minute}15.png"),
    "vera": ("VERA", "full/bf/{subject:03}-F/{subject:03}_{hand_initial}_{capture}.png"),
    "generic": ("person/finger/image", "{subject}/finger é{finger}/{unpadded_number}.BMP"),
    "generic_nested": ("person/finger/image", "export/{subject}/{finger}/image {unpadded_number}.tiff"),
}


def format_path(template, subject, finger, capture):
    hand = "left" if finger == 1 else "right"
    return template.format(
        subject=subject,
        finger=finger,
        capture=capture,
        hand=hand,
        hand_initial=hand[0].upper(),
        session="1st" if capture < 3 else "2nd",
        session_capture=2 - capture % 2,
        minute=60 - capture,
        unpadded_number=4 * capture,
    )


def create_empty_files(root, relative_paths):
    for relative_path in relative_paths:
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).touch()
    return root


@pytest.mark.parametrize(("layout", "template"), LAYOUTS.values(), ids=LAYOUTS)
def test_read_dataset_labels_each_layout(tmp_path, layout, template):
    keys = list(itertools.product(range(1, 13), (1, 2), range(1, 5)))
    relative_paths = [format_path(template, *key) for key in keys]
    dataset = read_dataset(create_empty_files(tmp_path, relative_paths))
    assert dataset.layout == layout
    assert [sample.path for sample in dataset.samples] == [tmp_path / path for path in relative_paths]
    expected_labels = [(subject, capture) for subject, _, capture in keys]
    assert [(int(sample.subject), sample.capture_number) for sample in dataset.samples] == expected_labels
    assert len(dataset.group_by_finger()) == 24
    assert {int(sample.subject) for sample in dataset.select_samples(Split.TEST)} == {5, 10}
    assert {int(sample.subject) for sample in dataset.select_samples(Split.TRAIN)} == set(range(1, 13)) - {5, 10}


@pytest.mark.parametrize(
    "template",
    [
        "image/Session{session}/{modality}/{finger:03}/{finger:03}_01.bmp",
        "Process_gray_full_840_{session}class/{prefix}_process_gray_{session}class/{finger:03}/a.bmp",
    ],
)
def test_nupt_layout_merges_sessions_and_excludes_fingerprints(tmp_path, template):
    modalities = [("FingerVein", "FV"), ("FingerPrint", "FP")]
    relative_paths = [
        template.format(session=session, finger=finger, modality=modality, prefix=prefix)
        for session, finger, (modality, prefix) in itertools.product((1, 2), (1, 2, 3), modalities)
    ]
    dataset = read_dataset(create_empty_files(tmp_path, relative_paths))
    assert (dataset.layout, dataset.unmatched_paths) == ("NUPT-FPV", ())
    assert [sample.session for sample in dataset.samples] == [1, 2] * 3
    assert [len(samples) for samples in dataset.group_by_finger().values()] == [2, 2, 2]


def test_read_dataset_prefers_raw_frames_to_crops(tmp_path):
    variants = itertools.product(("Captured images", "ROIs"), (1, 2))
    create_empty_files(tmp_path, [f"{directory}/001/L_Fore/0{capture}.bmp" for directory, capture in variants])
    assert [sample.path.parts[-4] for sample in read_dataset(tmp_path).samples] == ["Captured images"] * 2
    assert [sample.path.parts[-4] for sample in read_dataset(tmp_path / "ROIs").samples] == ["ROIs"] * 2


def test_read_dataset_separates_attack_samples(tmp_path):
    dataset = read_dataset(create_empty_files(tmp_path, ["full/bf/001-M/001_L_1.png", "full/pa/001-M/001_L_1.png"]))
    assert [sample.path.parts[-3] for sample in dataset.samples] == ["bf"]
    assert [sample.path.parts[-3] for sample in dataset.attack_samples] == ["pa"]


def test_read_dataset_ignores_system_files_and_symlink_cycles(tmp_path):
    system_files = ["a/Thumbs.db", ".DS_Store", "a/._1.bmp", "__MACOSX/a/1.bmp", ".git/x/1.png"]
    create_empty_files(tmp_path, ["a/1.bmp", "a/2.bmp", "b/1.bmp", *system_files])
    (tmp_path / "empty").mkdir()
    (tmp_path / "a" / "cycle").symlink_to(tmp_path)
    dataset = read_dataset(tmp_path)
    assert (len(dataset.samples), dataset.subjects, dataset.unmatched_paths) == (3, ["a", "b"], ())


def test_read_dataset_gives_reason_for_each_unused_file(tmp_path):
    create_empty_files(tmp_path, ["a/1.bmp", "a/2.jfif", "a/Thumbs.db", "b/1.gif", "b/2.jp2", "cover.png"])
    (tmp_path / "c").symlink_to(tmp_path / "missing")
    reasons = {path.name: reason for path, reason in read_dataset(tmp_path).unused_paths.items()}
    expected_reasons = {"1.gif": "not supported", "2.jp2": "not supported", "c": "link", "cover.png": "layout"}
    assert reasons.keys() == expected_reasons.keys()
    assert all(expected_reasons[name] in reason for name, reason in reasons.items())


def test_read_dataset_lists_unmatched_images(tmp_path):
    dataset = read_dataset(create_empty_files(tmp_path, ["a/1.bmp", "a/2.bmp", "cover.png"]))
    assert dataset.unmatched_paths == (tmp_path / "cover.png",)


@pytest.mark.parametrize(
    ("relative_paths", "expected_message"),
    [([], "no images"), (["1.bmp", "2.bmp"], "PERSON/FINGER/IMAGE"), (["x/1/a/1.png", "y/1/a/1.png"], "several")],
)
def test_read_dataset_rejects_invalid_layout(tmp_path, relative_paths, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        read_dataset(create_empty_files(tmp_path, relative_paths))


@pytest.mark.parametrize("subjects", [["1", "2", "3", "5"], ["5", "10", "15"], ["1", "2", "5", "10", "ada"]])
def test_select_test_subjects_is_empty_if_unsplittable(subjects):
    assert not select_test_subjects(subjects)


@pytest.mark.parametrize(
    ("layout_id", "expected_sessions"), [("usm", [1, 1, 2, 2]), ("utfvp", [1, 1, 2, 2]), ("sdumla", [1, 1, 1, 1])]
)
def test_read_dataset_labels_sessions(tmp_path, layout_id, expected_sessions):
    relative_paths = [format_path(LAYOUTS[layout_id][1], 1, 1, capture) for capture in range(1, 5)]
    dataset = read_dataset(create_empty_files(tmp_path, relative_paths))
    assert [sample.session for sample in dataset.samples] == expected_sessions
