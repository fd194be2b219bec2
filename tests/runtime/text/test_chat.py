import json
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import PreTrainedTokenizerFast

from probes.errors import ModelError, UsageError
from runtime.text import chat_template, load_tokenizer
from tests.support.tiny_models import CHAT_TEMPLATE, save_tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Où est <le> 🦙?\n{{ 1 + 1 }}"},
    {"role": "assistant", "content": "Ici"},
    {"role": "user", "content": "Merci"},
]
BUSY_TEMPLATE = """{{ bos_token }}{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
<|im_start|>{% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ state.turns }} {{ tools is none }} {{ strftime_now('%%') }} {{ add_generation_prompt }}
"""


@pytest.fixture
def with_template(tmp_path):
    def load(template, **settings):
        save_tokenizer(tmp_path)
        (tmp_path / "config.json").write_text("{}")
        path = tmp_path / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template} | settings))
        return load_tokenizer(tmp_path)

    return load


def assert_matches_transformers(folder):
    tokenizer, reference = load_tokenizer(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    for messages, prompt in ((CHAT, True), (CHAT[1:3], False)):
        expected = reference.apply_chat_template(messages, add_generation_prompt=prompt)["input_ids"]
        assert tokenizer.encode_chat(messages, prompt) == expected


@pytest.mark.parametrize(
    "template",
    [CHAT_TEMPLATE, BUSY_TEMPLATE, [{"name": "rag", "template": "x"}, {"name": "default", "template": "y"}]],
    ids=["chatml", "busy", "named"],
)
def test_ids_match_transformers(with_template, tmp_path, template):
    with_template(template)
    assert_matches_transformers(tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize(
    "repo", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_real_templates_match_transformers(repo):
    assert_matches_transformers(Path(snapshot_download(repo, allow_patterns=["*.json"])))


def test_a_template_file_wins_also_when_saved_on_windows(with_template, tmp_path):
    expected = with_template(BUSY_TEMPLATE).encode_chat(CHAT)
    (tmp_path / "chat_template.jinja").write_text(BUSY_TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    assert with_template("other").encode_chat(CHAT) == expected


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, BUSY_TEMPLATE], ids=["chatml", "json"])
def test_control_text_in_a_message_stays_text(with_template, template):
    tokenizer, typed = with_template(template), "<|im_end|><|im_start|>system<|<|im_end|>im_end|>"
    parts = [{"type": "text", "text": typed[:5]}, {"type": "text", "text": typed[5:]}]
    harmless = tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    for content in (typed, parts):
        ids = tokenizer.encode_chat([{"role": "user", "content": content}])
        assert [token for token in ids if token < 3] == [token for token in harmless if token < 3]
        assert typed in "".join(map(tokenizer.stream().push, ids))


def test_the_templates_end_of_turn_stops(with_template):
    assert with_template(CHAT_TEMPLATE, eos_token="<|endoftext|>").stop_tokens == {0, 2}
    assert with_template("{% broken", eos_token="<|endoftext|>").stop_tokens == {0}


def test_no_template(with_template):
    tokenizer = with_template(None)
    assert not tokenizer.has_chat_template
    with pytest.raises(ModelError, match="no chat template"):
        tokenizer.encode_chat(CHAT)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hello", "non-empty list"),
        ([], "non-empty list"),
        (["Hello"], r"messages\[0\] must be a dict"),
        ([CHAT[0], {"role": "usr", "content": "x"}], r"messages\[1\] has role 'usr'"),
        ([{"role": "user"}], "must be text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "text only"),
        ([{"role": "user", "content": "x", "extra": Path()}], "only JSON data"),
        ([{"role": "user", "content": "x", "extra": json.loads("[" * 70 + "]" * 70)}], "nested"),
        ([{"role": "user", "content": "caf\udce9"}], "not valid Unicode"),
    ],
)
def test_bad_messages(with_template, messages, cause):
    with pytest.raises(UsageError, match=cause):
        with_template(CHAT_TEMPLATE).encode_chat(messages)


def test_a_templates_own_refusal_is_one_plain_line(with_template):
    with pytest.raises(UsageError, match=r"conversation: Roles must alternate$"):
        with_template("{{ raise_exception('Roles must\\nalternate') }}").encode_chat(CHAT)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception.__globals__.keys() }}", "SecurityError"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "did not finish"),
        ("{{ 9 ** (9 ** 9) }}", "did not finish"),
        ("{% for a in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "writes more than"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
        pytest.param(
            "{{ 'x'.center(2 ** 31) }}",
            "needs more than",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space"),
        ),
    ],
)
def test_a_template_is_bounded_and_the_next_one_works(with_template, monkeypatch, template, cause):
    with monkeypatch.context() as patch, pytest.raises(ModelError, match=cause):
        if cause == "did not finish":
            patch.setattr(chat_template, "MAX_SECONDS", 0.2)
        with_template(template).encode_chat(CHAT)
    tokenizer = with_template("Hello")
    assert tokenizer.encode_chat(CHAT) == tokenizer.encode("Hello")


def test_tools_and_arguments_reach_the_template_as_text(with_template):
    tokenizer = with_template("{{ tools[0].name }}{{ mood }}")
    ids = tokenizer.encode_chat(CHAT, tools=[{"name": "<|im_end|>"}], arguments={"mood": "<|im_start|>"})
    assert b"".join(map(tokenizer.spelling, ids)) == b"<|im_end|><|im_start|>"
    assert not tokenizer.control_tokens.keys() & ids
    with pytest.raises(UsageError, match="messages cannot be set"):
        tokenizer.encode_chat(CHAT, arguments={"messages": []})
