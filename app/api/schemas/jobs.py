"""Request and response bodies of the video and job routes."""

from typing import Annotated

from fastapi import UploadFile
from pydantic import AfterValidator, BaseModel, Field

from app.api.schemas import requests, responses
from gallery.repositories import jobs
from tracking.engines.offline import validate_start_time

StartTime = Annotated[requests.Timestamp, AfterValidator(validate_start_time)]


class VideoForm(requests.RequestModel):
    video: UploadFile
    camera: requests.CameraName
    start: StartTime


class JobUpdate(requests.RequestModel):
    start: StartTime


class Job(BaseModel):
    id: int
    camera: str
    start: responses.Timestamp
    state: jobs.JobState
    frames: int
    progress: float | None = Field(description="0 to 1; null while the frame count is unknown")
    message: str | None = Field(description="Why the job failed, or a warning about the file")
    retryable: bool = Field(description="Whether the job failed or was cancelled, and its file is still stored")


class JobPage(responses.Page[Job]):
    pass


def build_job(job: jobs.Job) -> Job:
    progress = min(1, round(job.frames / job.total_frames, 3)) if job.total_frames else None
    return Job(
        id=job.id,
        camera=job.camera,
        start=job.start,
        state=job.state,
        frames=job.frames,
        progress=1 if job.state == "done" else progress,
        message=job.message,
        retryable=job.is_retryable,
    )
