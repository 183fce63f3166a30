"""The application context and the request context, which FastAPI injects into the routes."""

import threading
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, Request, UploadFile

from app.api.auth import Authenticator, AuthorizedRoute
from app.api.pixel_budget import PixelBudget
from app.services.camera_service import CameraService
from app.services.identity_service import IdentityService
from app.services.search_service import SearchService
from app.services.video_job_service import VideoJobService
from gallery.gallery import Gallery
from gallery.repositories.audit_log import AuditBuffer
from runtime.common.images import decode_opened_image, open_image
from runtime.common.types import Image

REAUTHENTICATION_INTERVAL_SECONDS = 2


@dataclass(frozen=True)
class AppContext:
    """The objects that all requests share. It is stored as `app.state.context`."""

    gallery: Gallery
    identity_service: IdentityService
    search_service: SearchService
    camera_service: CameraService
    video_job_service: VideoJobService
    authenticator: Authenticator
    audit_buffer: AuditBuffer
    requires_https: bool = False  # Users reach the service over TLS, even if a proxy forwards plain HTTP to it.
    shutdown_event: threading.Event = field(default_factory=threading.Event)
    pixel_budget: PixelBudget = field(default_factory=PixelBudget)

    @contextmanager
    def decode_upload(self, upload: UploadFile) -> Iterator[Image]:
        """Decode `upload` once the pixel budget allows it. Keep no view of the result after the context."""
        # Pillow calls fileno(), which would move a SpooledTemporaryFile's content from memory to disk.
        file = getattr(upload.file, "_file", upload.file)
        with ExitStack() as reservation:
            with open_image(file, get_upload_name(upload)) as opened_image:
                reservation.enter_context(self.pixel_budget.reserve_pixels(opened_image.width * opened_image.height))
                image = decode_opened_image(opened_image)
            del opened_image  # Several decoders free their buffers only now.
            yield image


@dataclass(frozen=True)
class RequestContext:
    """An authenticated request."""

    request: Request

    @property
    def actor(self) -> str:
        """The name of the caller's API key."""
        return str(self.request.state.key.name)

    def audit_access(self, identity_ids: Iterable[int], action: str = "view", subject: str | None = None) -> None:
        """Buffer audit entries for `action`. A view with neither `identity_ids` nor `subject` is not recorded."""
        accessed_ids = list(identity_ids)
        if accessed_ids or subject or action != "view":
            context: AppContext = self.request.app.state.context
            context.audit_buffer.record_access(self.actor, action, accessed_ids, subject)

    async def iterate_while_authorized(self) -> AsyncIterator[None]:
        """Yield until the service shuts down, or until the caller's key or session is no longer valid."""
        context: AppContext = self.request.app.state.context
        last_check_time = time.monotonic()
        while not context.shutdown_event.is_set():
            if time.monotonic() - last_check_time > REAUTHENTICATION_INTERVAL_SECONDS:
                if not await anyio.to_thread.run_sync(context.authenticator.authenticate_request, self.request):
                    return
                last_check_time = time.monotonic()
            yield


async def _get_app_context(request: Request) -> AppContext:
    context: AppContext = request.app.state.context
    return context


async def _create_request_context(request: Request) -> RequestContext:
    return RequestContext(request)


AppContextDependency = Annotated[AppContext, Depends(_get_app_context)]
RequestContextDependency = Annotated[RequestContext, Depends(_create_request_context)]


def create_router(tag: str, prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=AuthorizedRoute)


def get_upload_name(upload: UploadFile) -> str:
    return upload.filename or "the upload"
