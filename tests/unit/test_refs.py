from hypothesis import given
from hypothesis import strategies as st
from support.parsers import check_ref_parsing


@given(st.text() | st.from_regex(r"[a-z./\\]{0,5}@?[0-9]{0,3}\n?", fullmatch=True))
def test_ref_cannot_name_a_path_outside_the_store(ref):
    check_ref_parsing(ref)
