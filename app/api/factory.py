"""Build the FastAPI application, with its services, routes and web page."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import version
from pathlib import Path

import anyio
from fastapi import Depends, FastAPI, Response
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from app.api.auth import VIEWER, Authenticator
from app.api.dependencies import AppContext
from app.api.error_handlers import register_error_handlers
from app.api.metrics import TimingMiddleware, create_metrics_registry
from app.api.middleware import DOCS_STATIC_PATH, WEB_STATIC_PATH, AuthMiddleware
from app.api.openapi import ERROR_RESPONSES, add_event_schemas
from app.api.routes import administration, cameras, events, identities, search, session, sightings, videos
from app.api.scheduling import RequestScheduler
from app.api.schemas import responses
from app.bootstrap import load_models, open_engine, open_gallery
from app.services.background_tasks import BackgroundTasks
from app.services.camera_service import CameraService
from app.services.identity_service import IdentityService
from app.services.search_service import SearchService
from app.services.video_job_service import VideoJobService
from app.settings import Settings
from gallery.repositories.audit_log import AuditBuffer
from gallery.repositories.cameras import save_camera
from runtime.common.errors import BusyError
from runtime.common.records import Camera
from tracking.association.associator import IdentityAssociator

WEB_DIRECTORY = Path(__file__).parents[1] / "web"
BEARER_SCHEME = Depends(HTTPBearer(auto_error=False))  # Only documents the key: AuthMiddleware checks it.


def create_app(context: AppContext) -> FastAPI:
    app = FastAPIOffline(
        title="crosscam",
        summary="Search for people by image, register them, and track them across cameras.",
        version=version("crosscam"),
        static_url=DOCS_STATIC_PATH,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    metrics_registry = create_metrics_registry(context)
    app.state.context = context
    app.state.scheduler = RequestScheduler(context.gallery.disk.check_space)
    app.add_middleware(AuthMiddleware, authenticator=context.authenticator)
    app.add_middleware(TimingMiddleware, registry=metrics_registry)
    register_error_handlers(app)
    for module in (search, identities, sightings, cameras, videos, events, session, administration):
        app.include_router(module.router, prefix="/v1", dependencies=[BEARER_SCHEME], responses=ERROR_RESPONSES)
    _add_monitoring_routes(app, context, metrics_registry)
    _add_web_routes(app)
    add_event_schemas(app)
    return app


def _add_monitoring_routes(app: FastAPI, context: AppContext, metrics_registry: CollectorRegistry) -> None:
    ping_limiter = anyio.CapacityLimiter(2)  # /health needs no key, so it must not use the shared thread pool.

    @app.get(
        "/health", operation_id="get_health", tags=["service"], responses={503: {"model": responses.ErrorResponse}}
    )
    async def get_health() -> responses.Health:
        """503 while the disk is full, the database is unreachable, or analysis fails on every connected camera."""
        if storage_problem := context.gallery.get_storage_problem():
            raise BusyError(storage_problem, "store_unavailable")
        if analysis_failure := context.camera_service.get_failure():
            raise BusyError(analysis_failure, "analysis_failing")
        if context.gallery.is_postgresql:
            await anyio.to_thread.run_sync(context.gallery.database.ping, limiter=ping_limiter)
        return responses.Health(status="ok")

    @app.get(
        "/metrics",
        operation_id="get_metrics",
        tags=["service"],
        response_class=PlainTextResponse,
        dependencies=[BEARER_SCHEME],
        openapi_extra=VIEWER,
    )
    def get_metrics() -> Response:
        """The metrics in the Prometheus text format."""
        return Response(generate_latest(metrics_registry), media_type=CONTENT_TYPE_LATEST)


def _add_web_routes(app: FastAPI) -> None:
    @app.get("/", operation_id="get_web_page", include_in_schema=False)
    async def get_web_page() -> FileResponse:
        return FileResponse(WEB_DIRECTORY / "index.html")

    app.mount(WEB_STATIC_PATH, StaticFiles(directory=WEB_DIRECTORY))


@contextmanager
def open_app(settings: Settings, sample_cameras: Sequence[Camera] = ()) -> Iterator[FastAPI]:
    """Load the models, open the gallery, start the services, and yield the application.

    `sample_cameras` are stored without validation, so their URLs may be video files.
    """
    models = load_models(settings)
    with ExitStack() as stack:
        gallery = stack.enter_context(open_gallery(settings.data, models.embedder, url=settings.store_url))
        associator = IdentityAssociator(gallery, models.thresholds, settings.alert_seconds)
        audit_buffer = AuditBuffer(gallery)
        with gallery.write_transaction() as connection:
            for camera in sample_cameras:
                save_camera(connection, camera)
            associator.get_site_model(connection)  # Fills the cache, so that the first search does not wait for it.
        stack.enter_context(closing(BackgroundTasks(gallery, audit_buffer, settings)))
        camera_service = CameraService(gallery, associator, open_engine(settings, models))
        stack.callback(camera_service.close)
        video_job_service = VideoJobService(gallery, associator, models, settings.max_fps, settings.retention_days)
        stack.callback(video_job_service.close)
        configured_secret = settings.api_key.get_secret_value() if settings.api_key else None
        context = AppContext(
            gallery=gallery,
            identity_service=IdentityService(gallery, associator, models),
            search_service=SearchService(gallery, associator, models),
            camera_service=camera_service,
            video_job_service=video_job_service,
            authenticator=Authenticator(gallery, configured_secret),
            audit_buffer=audit_buffer,
            requires_https=settings.uses_https,
        )
        yield create_app(context)
