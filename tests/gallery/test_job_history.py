"""The number of finished jobs that a gallery keeps."""

import time

from gallery.maintenance.restore import skip_issued_ids
from gallery.records import Page
from gallery.repositories import jobs


def test_latest_finished_jobs_are_kept_across_the_id_gap_of_a_restore(gallery, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_FINISHED_JOBS", 2)
    with gallery.write_transaction() as connection:
        for camera in ("first", "second", "third"):
            job = jobs.create_job(connection, "file", camera, 0, None, "digest")
            jobs.update_job(connection, job.id, state="done")
            skip_issued_ids(connection, time.time())
        assert [job.camera for job in jobs.list_jobs(connection, Page())] == ["third", "second"]
