import unicodedata

from hypothesis import given, settings
from hypothesis import strategies as st

from offload.console import plain


def test_ordinary_text_is_unchanged():
    text = "caf\u00e9\t\u4f60\u597d \U0001f469\u200d\U0001f4bb [bold]\n\u0645\u06cc\u200c\u0631\u0648\u0645"
    assert plain(text) == text


def test_escapes_are_spelled_out():
    assert plain("\x1b]52;c;x\x07\x9b2J\u202ea\r\n") == "\\x1b]52;c;x\\x07\\x9b2J\\u202ea\n"


@settings(derandomize=True, database=None)
@given(st.text(st.characters(max_codepoint=0xA0) | st.characters()), st.integers(0, 20))
def test_no_control_survives_however_a_stream_is_cut(text, cut):
    safe = plain(text[:cut]) + plain(text[cut:])
    assert safe == plain(text)
    assert all(unicodedata.category(each) not in ("Cc", "Cs") or each in "\n\t" for each in safe)
