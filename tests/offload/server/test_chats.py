"""Templates, grammars and the parser together, for a model that says what the test dictates."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

from offload.answer import Piece
from offload.model import Model
from offload.server import formats
from offload.server.call_readers import Call
from offload.server.chat_fields import Message, Tool
from offload.server.chats import ChatRequest, ChatStyle
from offload.server.replies import Delta
from runtime.grammar import Grammars
from runtime.text import load_tokenizer
from tests.support.tiny_models import CHAT_TEMPLATE, save_tokenizer

LIGHT = {"properties": {"on": {"const": True}}, "required": ["on"], "additionalProperties": False}
TOOLS = [Tool.model_validate({"function": {"name": "light", "parameters": LIGHT, "strict": True}})]
HELLO, CALL = [Message(role="user", content="Hello")], Call("light", {"on": True})
CONTROL = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>", "[TOOL_CALLS]", "[ARGS]"]
CONTROL += [
    "[THINK]",
    "[/THINK]",
    "<|tool_call|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|channel>",
    "<channel|>",
]
HISTORY = [
    Message.model_validate(message)
    for message in (
        {"role": "developer", "content": "Be brief."},
        {
            "role": "assistant",
            "tool_calls": [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"],
        },
        {"role": "tool", "tool_call_id": "b", "content": "2"},
        {"role": "tool", "tool_call_id": "a", "content": "1"},
    )
]


@pytest.fixture
def with_template(tmp_path):
    def make(template):
        save_tokenizer(tmp_path)
        backend = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
        backend.add_special_tokens(CONTROL)
        backend.save(path)
        (tmp_path / "config.json").write_text("{}")
        (tmp_path / "chat_template.jinja").write_text(template, encoding="utf-8")
        tokenizer = load_tokenizer(tmp_path)
        return ChatStyle(Model(SimpleNamespace(context=4096), None, tokenizer)), tokenizer

    return make


def spelled(tokenizer, tokens):
    return b"".join(map(tokenizer.spelling, tokens)).decode()


def reply(prompt, tokenizer, beginning):
    """The model writes `beginning`, then the lowest token allowed. None if the grammar forbids that."""
    constraint, decoder, pieces = (
        Grammars(tokenizer, 340).constraint(prompt.grammar),
        tokenizer.stream([9]),
        [],
    )
    wanted = tokenizer.encode(beginning)
    for position in range(500):
        allowed = constraint.allowed()
        token = wanted[position] if position < len(wanted) else int(np.argmax(allowed))
        if not allowed[token]:
            return None
        if token in tokenizer.stop_tokens:
            break
        constraint.advance([token])
        pieces.append(Piece(decoder.push(token), token))
    whole = Delta()
    for delta, _ in prompt.deltas((piece for piece in pieces), tokenizer):
        whole.extend(delta)
    return whole


@pytest.mark.parametrize(("sign", "style"), formats._SIGNS.items(), ids=range(len(formats._SIGNS)))
def test_every_format_reads_back_what_its_grammar_dictates(with_template, sign, style):
    chats, tokenizer = with_template(f"{{# {sign} {style.reasoning.close} #}}{CHAT_TEMPLATE}")
    thought = f"{style.reasoning.open}Hm.{style.reasoning.close}{style.message_start}"
    forced = chats.prompt(ChatRequest(HELLO, TOOLS, must_call=["light"], several_calls=False))
    assert reply(forced, tokenizer, thought) == Delta("Hm.", calls=[CALL])
    assert reply(forced, tokenizer, "Hello") is None

    shaped = chats.prompt(ChatRequest(HELLO, schema={"const": [1]}))
    assert reply(shaped, tokenizer, thought) == Delta("Hm.", "[1]")

    strict = chats.prompt(ChatRequest(HELLO, TOOLS))
    assert reply(strict, tokenizer, f"{style.text_start}Hello") == Delta(content="Hello")
    call = style.call_layout.replace("NAME", "light")
    for before, reasoning in (("", ""), (thought, "Hm.")):
        assert reply(strict, tokenizer, before + call.replace("JSON", '{"on": true}')) == Delta(
            reasoning, calls=[CALL]
        )
        assert reply(strict, tokenizer, before + call.replace("JSON", '{"on": 1}')) is None


def test_reasoning_that_the_template_opens_can_be_switched_off(with_template):
    chats, tokenizer = with_template("{# </think> #}" + CHAT_TEMPLATE + "{{ reasoning_effort }}<think>\n")
    prompt = chats.prompt(ChatRequest(HELLO, schema={"const": 1}, effort="high"))
    assert spelled(tokenizer, prompt.tokens).endswith("high<think>")
    assert reply(prompt, tokenizer, "Hm.</think>\n\n") == Delta("Hm.", "1")
    prompt = chats.prompt(ChatRequest(HELLO, schema={"const": 1}, effort=False))
    assert spelled(tokenizer, prompt.tokens).endswith("<think></think>")
    assert reply(prompt, tokenizer, "") == Delta(content="1")


def test_a_template_that_knows_tools_gets_them_as_data(with_template):
    chats, tokenizer = with_template('{# <tool_call> #}{{ {"tools": tools, "messages": messages} | tojson }}')
    seen = json.loads(spelled(tokenizer, chats.prompt(ChatRequest(HISTORY, TOOLS)).tokens))
    system, assistant, second, first = seen["messages"]
    assert seen["tools"][0]["function"] == {"name": "light", "description": "", "parameters": LIGHT}
    assert system == {"role": "system", "content": "Be brief."}
    for call, result in zip(assistant["tool_calls"], (first, second), strict=True):
        assert (call["id"], call["function"]) == (
            result["tool_call_id"],
            {"name": result["name"], "arguments": {}},
        )
        assert len(call["id"]) == 9


def test_a_template_that_knows_no_tools_loses_nothing(with_template):
    chats, tokenizer = with_template(CHAT_TEMPLATE)
    system, assistant, user, _ = spelled(tokenizer, chats.prompt(ChatRequest(HISTORY, TOOLS)).tokens).split(
        "<|im_end|>"
    )
    assert "Be brief." in system and '"name": "light"' in system
    assert assistant.count("<tool_call>") == 2
    assert "user\n<tool_response>\n2\n</tool_response>\n<tool_response>\n1\n</tool_response>" in user


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("", "system:A|system:B|user:C|user:D|assistant:E|system:F|user:G|"),
        ("{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}",
         "system:A\n\nB|user:C|user:D|assistant:E|user:F|user:G|"),
        ("{% if m.role == 'system' or not loop.first and m.role == loop.previtem.role %}"
         "{{ raise_exception('roles must alternate') }}{% endif %}",
         "user:A\n\nB\n\nC\n\nD|assistant:E|user:F\n\nG|"),
    ],
    ids=["takes all", "drops later system messages", "refuses system messages and repeats"],
)  # fmt: skip
def test_no_message_is_dropped_or_refused_for_its_place(with_template, check, expected):
    chats, tokenizer = with_template(
        "{% for m in messages %}" + check + "{{ m.role }}:{{ m.content }}|{% endfor %}"
    )
    roles = ["system", "developer", "user", "user", "assistant", "system", "user"]
    messages = [Message(role=role, content=text) for role, text in zip(roles, "ABCDEFG", strict=True)]
    assert spelled(tokenizer, chats.prompt(ChatRequest(messages)).tokens) == expected


def test_a_template_that_shows_one_call_a_turn_gets_each_before_its_result(with_template):
    chats, tokenizer = with_template(
        "{# <tool_call> #}{% for m in messages %}"
        "{{ m.tool_calls[0].function.values() | join if m.tool_calls else m.content }}|{% endfor %}"
    )
    assert spelled(tokenizer, chats.prompt(ChatRequest(HISTORY)).tokens) == "Be brief.|a{}|1|b{}|2|"
