"""/api/chat, /api/generate, and the endpoints that describe the model."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from offload.answer import Answer, Piece
from offload.server.bodies import parse_body, read_body
from offload.server.chat_fields import Message
from offload.server.chats import ChatRequest
from offload.server.exchange import LINES, WHOLE, Document, Exchange, Result
from offload.server.logprobs import chat_logprobs
from offload.server.ollama_fields import ChatFields, GenerateFields, Generation, ShowFields
from offload.server.replies import Delta
from offload.server.service import Job, Service
from placement.plan import CPU
from placement.spec import tensors_of

API_VERSION = "0.12.11"  # clients choose features by Ollama's version
_NEVER = "9999-01-01T00:00:00Z"

Deltas = Iterator[tuple[Delta, Piece | None]]


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    listed, shown = _descriptions(service)

    @router.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> Document:
        return {"version": API_VERSION}

    @router.api_route("/api/tags", methods=["GET", "HEAD"])
    async def tags() -> Document:
        return {"models": [listed]}

    @router.get("/api/ps")
    async def running() -> Document:
        plan = service.model.plan
        sizes = {device.name: device.total_bytes for device in plan.devices}
        memory = {"size": sum(sizes.values()), "size_vram": sum(sizes.values()) - sizes[CPU]}
        return {"models": [listed | memory | {"expires_at": _NEVER, "context_length": plan.context}]}

    @router.post("/api/show")
    async def show(request: Request) -> Document:
        parse_body(await read_body(request), ShowFields)
        return shown

    @router.post("/api/chat")
    async def chat() -> Response:
        return Exchange(service, ChatFields, _chat)

    @router.post("/api/generate")
    async def generate() -> Response:
        return Exchange(service, GenerateFields, _generate)

    return router


def _chat(service: Service, job: Job, fields: ChatFields) -> Result:
    calls = 0

    def shape(delta: Delta) -> Document:
        nonlocal calls
        message: Document = {"role": "assistant", "content": delta.content}
        if delta.reasoning:
            message["thinking"] = delta.reasoning
        for call in delta.calls:
            message.setdefault("tool_calls", []).append({"function": {"index": calls, **call._asdict()}})
            calls += 1
        return {"message": message}

    if not fields.messages:
        return _loaded(service, shape)
    request = ChatRequest(fields.messages, fields.tools, schema=fields.wanted_schema, effort=fields.think)
    prompt = service.chats.prompt(request)
    answer = job.generate(prompt.tokens, grammar=prompt.grammar, **fields.generate_options())
    return _result(service, fields, answer, prompt.deltas(answer, service.model.tokenizer), shape)


def _generate(service: Service, job: Job, fields: GenerateFields) -> Result:
    def shape(delta: Delta) -> Document:
        return {"response": delta.content} | ({"thinking": delta.reasoning} if delta.reasoning else {})

    if not fields.prompt:
        return _loaded(service, shape)
    model, options = service.model, fields.generate_options()
    if fields.raw or not model.has_chat_template:
        text = fields.prompt if fields.raw or not fields.system else f"{fields.system}\n\n{fields.prompt}"
        tokens = fields.context + model.prompt_tokens(text)
        answer = job.generate(tokens, json_schema=fields.wanted_schema, **options)
        deltas: Deltas = ((Delta(content=piece.text), piece) for piece in answer)
    else:
        system = [Message(role="system", content=fields.system)] if fields.system else []
        messages = [*system, Message(role="user", content=fields.prompt)]
        prompt = service.chats.prompt(ChatRequest(messages, schema=fields.wanted_schema, effort=fields.think))
        tokens = fields.context + prompt.tokens
        answer = job.generate(tokens, grammar=prompt.grammar, **options)
        deltas = prompt.deltas(answer, model.tokenizer)
    return _result(service, fields, answer, deltas, shape, None if fields.raw else tokens)


def _result(
    service: Service,
    fields: Generation,
    answer: Answer,
    deltas: Deltas,
    shape: Callable[[Delta], Document],
    context: list[int] | None = None,
) -> Result:
    def document(delta: Delta, pieces: list[Piece], done: bool) -> Document:
        logprobs = chat_logprobs(pieces, service.model.tokenizer)
        return _header(service) | shape(delta) | {"done": done} | ({"logprobs": logprobs} if logprobs else {})

    def documents() -> Iterator[Document]:
        start, unsent, pieces = time.perf_counter_ns(), Delta(), []
        for delta, piece in deltas:
            pieces += (own := [piece] if piece else [])
            if not fields.stream:
                unsent.extend(delta)
            elif delta or (own and fields.logprobs):
                yield document(delta, own, done=False)
        last = document(unsent, [] if fields.stream else pieces, done=True) | _summary(answer, start)
        yield last if context is None else last | {"context": context + [piece.token for piece in pieces]}

    return Result(LINES if fields.stream else WHOLE, documents())


def _summary(answer: Answer, start_ns: int) -> Document:
    """Clients divide the counts by the durations, so none is 0."""
    usage = answer.usage
    return {
        "done_reason": "stop" if answer.finish_reason == "stop" else "length",
        "total_duration": time.perf_counter_ns() - start_ns,
        "load_duration": 0,
        "prompt_eval_count": usage.prompt_tokens,
        "prompt_eval_duration": int(usage.first_token_seconds * 1e9) or 1,
        "eval_count": usage.new_tokens,
        "eval_duration": int(1e9 * usage.new_tokens / usage.decode_tps) if usage.decode_tps else 1,
    }


def _loaded(service: Service, shape: Callable[[Delta], Document]) -> Result:
    """An empty request asks Ollama to load the model."""
    return Result(WHOLE, iter([_header(service) | shape(Delta()) | {"done": True, "done_reason": "load"}]))


def _header(service: Service) -> Document:
    return {"model": service.name, "created_at": _timestamp(time.time())}


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _descriptions(service: Service) -> tuple[Document, Document]:
    """For /api/tags and /api/show. They name no file."""
    model, spec = service.model, service.model.plan.spec
    tensors = {tensor for block in spec.parts.values() for tensor in tensors_of(block)}
    by_type: Counter[str] = Counter()
    for tensor in tensors:
        by_type[tensor.type] += tensor.elements
    count = by_type.total()
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": spec.architecture,
        "families": [spec.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": by_type.most_common(1)[0][0],
    }
    both = {"modified_at": _timestamp(service.started), "details": details}
    size = {"size": sum(tensor.packed_bytes for tensor in tensors)}
    digest = hashlib.sha256(f"{service.name} {sorted(by_type.items())}".encode()).hexdigest()
    facts = {
        "general.architecture": spec.architecture,
        "general.basename": service.name,
        "general.parameter_count": count,
        f"{spec.architecture}.context_length": model.plan.context,  # what a request may use
        f"{spec.architecture}.block_count": len(spec.layers),
        f"{spec.architecture}.embedding_length": spec.hidden_size,
    }
    capabilities = [
        "completion",
        *["tools"] * model.has_chat_template,
        *["thinking"] * service.chats.can_reason,
    ]
    return (
        {"name": service.name, "model": service.name, "digest": digest} | size | both,
        {
            "modelfile": "",
            "parameters": f"num_ctx {model.plan.context}",
            "template": model.tokenizer.chat_template or "",
        }
        | {"model_info": facts, "capabilities": capabilities}
        | both,
    )
