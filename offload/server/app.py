"""All routes, behind the guard."""

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from offload.server import ollama_api, ollama_models, openai_api
from offload.server.errors import ApiError
from offload.server.guard import Access, Guard
from offload.server.metrics import CountResponses
from offload.server.service import Service, public_plan


def make_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.include_router(openai_api.routes(service))
    app.include_router(ollama_api.routes(service))
    app.include_router(ollama_models.routes(service))
    app.add_middleware(Guard, access=access)
    if access.origins:  # around the guard, so that an allowed page can read why it was refused
        app.add_middleware(
            CORSMiddleware, allow_origins=sorted(access.origins), allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(CountResponses, metrics=service.metrics)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def greeting() -> Response:
        return PlainTextResponse("offload is running")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/plan")
    async def plan() -> Response:
        return JSONResponse(public_plan(service.model.plan, service.name))

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.response(request.scope["path"])

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: this server answers chats and completions with one model"
        response = ApiError(error.status_code, message).response(request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    return app
