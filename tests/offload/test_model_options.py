"""Stop strings, logprobs, schemas and threads, through the Python API."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import offload
from offload.markers import first_marker, settled_length
from tests.support.tiny_models import reference_logits, save_checkpoint

GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    reference = save_checkpoint(folder)
    with offload.load(folder, context=256, parallel=8, kv_tokens=256) as model:
        yield model, reference


@pytest.fixture
def model(loaded):
    yield loaded[0]
    assert loaded[0].status().held_pages == 0


def text_of(pieces):
    return "".join(piece.text for piece in pieces)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("ab", max_size=8), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_text_is_settled_up_to_the_first_unfinished_marker(text, markers):
    unfinished = [
        start
        for start in range(len(text))
        if any(each.startswith(text[start:]) and each != text[start:] for each in markers)
    ]
    assert settled_length(text, markers) == min(unfinished, default=len(text))
    assert (first_marker(text, markers) is None) == (not any(each in text for each in markers))


def test_a_stop_string_ends_the_text_wherever_tokens_divide_it(model):
    whole = text_of(model.generate("Hello", **GREEDY))
    for start in range(0, 30, 3):
        stop = whole[start : start + 4]
        answer = model.generate("Hello", stop=["never", stop], **GREEDY)
        assert (text_of(answer), answer.finish_reason) == (whole[: whole.index(stop)], "stop")
    answer = model.generate("Hello", stop=whole[-3:] + "more", **GREEDY)
    pieces = list(answer)
    assert (text_of(pieces), len(pieces), answer.finish_reason) == (whole, 40, "length")


def test_logprobs_of_prompt_and_answer_are_the_models_own(loaded):
    model, reference = loaded
    prompt = model.tokenize("Hello world of the user")
    options = {"temperature": 2, "frequency_penalty": 1, "logit_bias": {40: 3}, "ignore_eos": True}
    answer = model.generate(prompt, max_tokens=6, logprobs=3, prompt_logprobs=True, **options)
    pieces = list(answer)
    tokens = prompt + [piece.token for piece in pieces]
    expected = torch.tensor(reference_logits(reference, tokens[:-1])).log_softmax(-1)
    scores = [*answer.prompt_logprobs, *(piece.logprobs for piece in pieces)]
    for row, token, found in zip(expected, tokens[1:], scores, strict=True):
        assert found.logprob == pytest.approx(row[token].item(), abs=0.02)
        assert [value for _, value in found.top] == pytest.approx(row.topk(3).values.tolist(), abs=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_even_a_random_model_follows_a_schema(model, seed):
    properties = {
        "name": {"type": "string", "maxLength": 8},
        "mark": {"const": "<|im_end|> é"},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    answer = model.chat([{"role": "user", "content": "Hello"}], json_schema=schema, seed=seed, top_k=40)
    jsonschema.validate(json.loads(text_of(answer)), schema)
    assert answer.finish_reason == "stop"


def test_threads_get_the_text_they_get_alone_even_when_preempted(model):
    def read(index):
        return text_of(model.generate(f"Hello {index}", **GREEDY | {"max_tokens": 150}))

    alone, before = [read(index) for index in range(8)], model.status()
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(read, range(8))) == alone
    assert model.status().preemptions > before.preemptions


def test_dropping_or_cancelling_an_answer_frees_its_pages(model):
    for end in (offload.Answer.close, offload.Answer.cancel, lambda answer: None):
        answer = model.generate("Hello", stop="never", **GREEDY)
        next(answer)
        assert model.status().held_pages == 1
        end(answer)
        del answer
        assert model.status().held_pages == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stop": [""]}, "each stop"),
        ({"stop": 3}, "stop must be"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {330: 1}}, "outside this model's vocabulary"),
        ({"json_schema": "{}"}, "must be a dict"),
        ({"json_schema": {"type": "nothing"}}, "cannot be followed"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be followed"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be followed"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos"),
        ({"grammar": "start: missing"}, "cannot be followed"),
        ({"stops": "x"}, "no option 'stops'.*json_schema"),
    ],
)
def test_bad_options_are_refused_before_any_work(model, options, cause):
    with pytest.raises(offload.UsageError, match=cause):
        model.generate("Hello", **options)
