"""Streams answers to the terminal and keeps a chat's history."""

from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

from offload.answer import Answer, Usage
from offload.commands.dashboard import answer_with_panel, bare_answer, show_loaded
from offload.console import say
from offload.model import Model
from offload.pace import Pace
from probes.errors import ContextError, UsageError

_ROOM_SHARE = 8  # old turns make way until one part in this many of the context is free for the answer


class Conversation:
    def __init__(self, model: Model, system: str | None, generation: dict[str, Any], dashboard: bool = False):
        if system is not None and not model.has_chat_template:
            raise UsageError("this model has no chat template, so it takes no --system message")
        self._model, self._generation = model, generation
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []  # user and assistant by turns
        self._pace, self._showing = Pace(model), answer_with_panel if dashboard else bare_answer
        if dashboard:
            show_loaded(model.plan)

    def chat(self) -> None:
        if not self._model.has_chat_template:
            raise UsageError("this model has no chat template; give it a prompt to continue instead")
        with suppress(ImportError):
            import readline  # noqa: F401  # gives input() editing and history

        say(
            'Ctrl-C stops an answer. /clear forgets the chat, """ wraps several lines, /bye or Ctrl-D leaves.'
        )
        while True:
            try:
                line = _read_message()
                if line.strip() in ("/bye", "/exit", "/quit"):
                    return
                if line.strip() == "/clear":
                    self._turns.clear()
                    say("The chat is forgotten.")
                elif line.strip():
                    self.answer(line)
            except KeyboardInterrupt:
                say("\nStopped. /bye or Ctrl-D leaves.")
            except EOFError:
                say("")
                return
            except (ContextError, UsageError) as error:
                say(f"error: {error}", style="red")

    def answer(self, prompt: str) -> None:
        """Stream the answer. If it is interrupted, the chat keeps what there was of it."""
        answer, texts = self._start(prompt), list[str]()
        try:
            self._stream(answer, texts, echo=True)
        finally:
            self._turns += [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": "".join(texts)},
            ]
        say(_describe(answer.usage) + (" Ended at --max-tokens." if answer.finish_reason == "length" else ""))

    def answer_as_json(self, prompt: str) -> dict[str, Any]:
        answer, texts = self._start(prompt), list[str]()
        self._stream(answer, texts, echo=False)
        text, usage = "".join(texts), answer.usage
        rates = {"prefill_tps": usage.prefill_tps, "decode_tps": usage.decode_tps}
        return {"text": text, "finish_reason": answer.finish_reason, **asdict(usage), **rates}

    def _stream(self, answer: Answer, texts: list[str], echo: bool) -> None:
        with closing(answer), self._showing(self._pace, answer.usage, echo) as write:
            for piece in self._pace.follow(answer):
                texts.append(piece.text)
                write(piece.text)

    def _start(self, prompt: str) -> Answer:
        model = self._model
        if not model.has_chat_template:
            say("This model has no chat template, so it continues the prompt as plain text.")
            return model.generate(prompt, **self._generation)

        def begin(dropped: int) -> Answer:
            messages = [*self._opening, *self._turns[dropped:], {"role": "user", "content": prompt}]
            return model.chat(messages, **self._generation)

        context = model.plan.context
        room = min(context // _ROOM_SHARE, self._generation["max_tokens"] or context)
        for dropped in range(0, len(self._turns), 2):
            with suppress(ContextError):
                if (answer := begin(dropped)).usage.prompt_tokens + room <= context:
                    break
        else:
            dropped = len(self._turns)
            answer = begin(dropped)
        if dropped:
            turns = "turn was" if dropped == 2 else f"{dropped // 2} turns were"
            say(f"The context of {context:,} tokens is full: the oldest {turns} dropped.", style="yellow")
            del self._turns[:dropped]
        return answer


def _read_message() -> str:
    message = input(">>> ")
    if not message.startswith('"""'):
        return message
    message = message[3:]
    while not message.rstrip().endswith('"""'):
        message += "\n" + input("... ")
    return message.rstrip()[:-3].strip("\n")


def _describe(usage: Usage) -> str:
    if not usage.new_tokens:
        return "The model gave no answer."
    cached = f", {usage.cached_tokens:,} cached" if usage.cached_tokens else ""
    speed = f" at {usage.decode_tps:.1f} tok/s" if usage.decode_tps else ""
    if usage.drafted_tokens:
        speed += f"; {usage.accepted_tokens:,} of {usage.drafted_tokens:,} guesses were right"
    return (
        f"First token in {usage.first_token_seconds:.2f} s ({usage.prompt_tokens:,} prompt tokens{cached}); "
        f"{usage.new_tokens:,} new{speed}."
    )
