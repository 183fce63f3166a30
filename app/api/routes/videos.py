"""Routes for uploaded videos and the jobs that analyze them."""

from typing import Annotated

from fastapi import File, Query

from app.api.auth import ADMIN, OPERATOR, VIEWER
from app.api.dependencies import AppContextDependency, RequestContextDependency, create_router, get_upload_name
from app.api.schemas.jobs import Job, JobPage, JobUpdate, VideoForm, build_job
from app.api.schemas.requests import PageQuery, PathId
from gallery.repositories import jobs

router = create_router("recordings")


@router.post("/videos", operation_id="upload_video", status_code=202, openapi_extra=OPERATOR)
def upload_video(
    form: Annotated[VideoForm, File()], context: AppContextDependency, caller: RequestContextDependency
) -> Job:
    """Queue a video file. It is tracked as if `camera` had streamed it from `start` on, and then deleted.

    If `camera` already has a job for the same file, that job and its sightings move to `start`.
    """
    file_name = get_upload_name(form.video)
    job = context.video_job_service.add_job(form.video.file, file_name, form.camera, form.start, caller.actor)
    return build_job(job)


@router.get("/jobs", operation_id="list_jobs", openapi_extra=VIEWER)
def list_jobs(query: Annotated[PageQuery, Query()], context: AppContextDependency) -> JobPage:
    with context.gallery.read_transaction() as connection:
        items = [build_job(job) for job in jobs.list_jobs(connection, query.build_page())]
    return JobPage.paginate_items(items, query.limit)


@router.get("/jobs/{id}", operation_id="get_job", openapi_extra=VIEWER)
def get_job(job_id: PathId, context: AppContextDependency) -> Job:
    with context.gallery.read_transaction() as connection:
        return build_job(jobs.get_job(connection, job_id))


@router.patch("/jobs/{id}", operation_id="update_job", openapi_extra=OPERATOR)
def update_job(job_id: PathId, body: JobUpdate, context: AppContextDependency, caller: RequestContextDependency) -> Job:
    """Correct the time of the video's first frame. Its sightings move with it."""
    return build_job(context.video_job_service.retime_job(job_id, body.start, caller.actor))


@router.post("/jobs/{id}/cancel", operation_id="cancel_job", openapi_extra=OPERATOR)
def cancel_job(job_id: PathId, context: AppContextDependency, caller: RequestContextDependency) -> Job:
    """Stop a queued or running job. Its file and its stored sightings are retained."""
    return build_job(context.video_job_service.cancel_job(job_id, caller.actor))


@router.post("/jobs/{id}/retry", operation_id="retry_job", status_code=202, openapi_extra=OPERATOR)
def retry_job(job_id: PathId, context: AppContextDependency, caller: RequestContextDependency) -> Job:
    """Queue a failed or cancelled job. It resumes where it stopped."""
    return build_job(context.video_job_service.retry_job(job_id, caller.actor))


@router.delete("/jobs/{id}", operation_id="remove_job", status_code=204, openapi_extra=ADMIN)
def remove_job(job_id: PathId, context: AppContextDependency, caller: RequestContextDependency) -> None:
    """Delete the job, its file and its sightings. This is refused while any of those sightings is on hold."""
    context.video_job_service.remove_job(job_id, caller.actor)
