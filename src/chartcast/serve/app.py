"""The FastAPI application and its routes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response, Security
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from chartcast.predictor import Predictor
from chartcast.serve.errors import RequestError, convert_validation_errors
from chartcast.serve.middleware import AccessConfig, AccessMiddleware
from chartcast.serve.model_card import NOTICE, ModelCard, build_model_card
from chartcast.serve.patient_view import build_patient_view
from chartcast.serve.schemas import ErrorResponse, PatientRecords, PredictRequest, PredictResponse
from chartcast.serve.scoring import build_predict_response

_SCRIPTS = ("page.js", "elements.js", "records.js", "patient.js", "plots.js")
_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}": (name, "text/javascript") for name in _SCRIPTS},
}


def create_app(predictor: Predictor, access: AccessConfig | None = None) -> FastAPI:
    """Create the ASGI application.

    Args:
        predictor: The model to serve.
        access: Accepted host names and the token. By default, loopback only and no token.

    Returns:
        An application with the API routes and the page.
    """
    access = access or AccessConfig()
    app = FastAPI(
        title="chartcast",
        description=NOTICE,
        version=version("chartcast"),
        docs_url=None,  # Swagger UI and ReDoc load their scripts from other sites
        redoc_url=None,
        responses={"4XX": {"model": ErrorResponse, "description": "An error, which names the invalid field."}},
        exception_handlers={RequestValidationError: _handle_validation_error, HTTPException: _handle_http_error},
    )
    app.add_middleware(AccessMiddleware, access=access, public_paths=frozenset({"/health", *_STATIC_FILES}))
    # The middleware checks the token. This dependency only declares it in the OpenAPI description.
    _add_api_routes(app, predictor, [Security(HTTPBearer(auto_error=False))] if access.token else [])
    for path, (file_name, media_type) in _STATIC_FILES.items():
        app.get(path, include_in_schema=False)(_make_static_handler(file_name, media_type))
    return app


def _add_api_routes(app: FastAPI, predictor: Predictor, security: list[Any]) -> None:
    # One thread: a small request holds the GIL throughout, so more threads would only increase latency.
    executor = ThreadPoolExecutor(1, "chartcast-serve")
    model_card = build_model_card(predictor)

    async def run_in_executor[T](build_response: Callable[[Predictor, T], Any], request: T) -> Response:
        return await asyncio.wrap_future(executor.submit(lambda: JSONResponse(build_response(predictor, request))))

    @app.post("/predict", response_model=PredictResponse, dependencies=security)
    async def predict(request: PredictRequest) -> Response:
        """Predict the risks of the patients in the request. They equal those of `chartcast predict`."""
        return await run_in_executor(build_predict_response, request)

    @app.post("/chart", response_model=dict[str, Any], dependencies=security)
    async def get_patient_view(request: PatientRecords) -> Response:
        """Return the page's data for one patient. The format is not stable: programs should use /predict."""
        return await run_in_executor(build_patient_view, request)

    @app.get("/model", dependencies=security)
    async def get_model_card() -> ModelCard:
        """Return the model's intended use, validation results and expected inputs."""
        return model_card

    @app.get("/health")
    async def check_health() -> dict[str, str]:
        """Report that the server is running."""
        return {"status": "ok"}


def _make_static_handler(file_name: str, media_type: str) -> Callable[[], Response]:
    content = (files(__package__) / "static" / file_name).read_bytes()
    return lambda: Response(content, media_type=media_type)


async def _handle_validation_error(_: Request, error: Any) -> Response:
    return convert_validation_errors(error.errors()).to_response()


async def _handle_http_error(_: Request, error: Any) -> Response:
    field = {404: "path", 405: "method"}.get(error.status_code, "body")
    return RequestError(error.status_code, field, f"{error.detail}.", error.headers).to_response()
