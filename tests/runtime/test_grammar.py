"""Grammars on SentencePiece vocabularies, whose text begins with a space and falls back on bytes."""

import json

import gguf
import jsonschema
import numpy as np
import pytest

from runtime.grammar import Grammars, json_rule
from runtime.text import load_tokenizer
from tests.support.tiny_models import finish_gguf

PIECES = [*'\u2581{}":,abt', '{"', '":', "ab", "\u2581a", '\u2581"', "\u2581{", "\u2581\u2581"]
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES, "<tag>"]


@pytest.fixture(params=[True, False], ids=["space-prefix", "no-prefix"])
def tokenizer(request, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "pieces.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(PIECES), 4])
    writer.add_add_space_prefix(request.param)
    return load_tokenizer(finish_gguf(writer))


@pytest.mark.parametrize("dictated", ["ab  a", "\xe9\U0001f999\n", "a</s>b", "a<tag>ab", "a\u2581ab"])
def test_any_allowed_tokens_spell_an_instance_of_the_schema(tokenizer, dictated):
    properties = {"a": {"const": dictated}, "b": {"type": "string", "maxLength": 6}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["a", "b"],
        "additionalProperties": False,
    }
    constraint = Grammars(tokenizer, len(TOKENS)).constraint(f"start: {json_rule(schema)}")
    dice = np.random.default_rng(0)
    for _ in range(5):
        constraint.restart()
        stream, text = tokenizer.stream(tokenizer.encode("a")), ""
        while (token := int(dice.choice(np.flatnonzero(constraint.allowed())))) not in tokenizer.stop_tokens:
            constraint.advance([token])
            text += stream.push(token)
        jsonschema.validate(json.loads(text), schema)
