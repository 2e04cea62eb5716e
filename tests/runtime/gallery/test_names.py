import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fvedge.runtime import InvalidInputError
from fvedge.runtime.gallery import clean_name, get_name_key


@pytest.mark.parametrize("name", ["", "  ", "a\nb", "a\0", "\x1b[2J", "x" * 201, "\udcff", "a\u202eb", None, 7])
def test_clean_name_rejects_invalid_input(name):
    with pytest.raises(InvalidInputError, match="one line"):
        clean_name(name)


@settings(max_examples=300)
@given(st.text(max_size=20), st.sampled_from(["NFC", "NFD"]))
def test_name_key_ignores_normalization_form(text, form):
    try:
        name = clean_name(text)
    except InvalidInputError:
        return
    assert clean_name(name) == name
    assert get_name_key(clean_name(f" {unicodedata.normalize(form, text)}\t")) == get_name_key(name)
