"""The checks of `crosscam doctor`."""

from pathlib import Path

from app.bootstrap import open_gallery
from app.cli import doctor
from app.settings import Settings
from gallery.repositories import cameras
from runtime.common.records import Camera


def test_missing_encryption_key_fails_the_store_check(models, monkeypatch):
    monkeypatch.setattr(doctor, "load_detector", lambda _: models.detector)
    monkeypatch.setattr(doctor, "load_embedder", lambda _: models.embedder)
    settings = Settings(data=Path("data"), device="cpu")
    with open_gallery(settings.data, models.embedder) as gallery, gallery.write_transaction() as connection:
        cameras.save_camera(connection, Camera("gate", "rtsp://viewer:s3cret@127.0.0.1/gate", paused=True))
    results = {result.component: result for result in doctor.run_diagnostics(settings)}
    assert results["store"].passed
    assert "camera gate" in results

    (key_path,) = settings.data.glob("secret-*.key")
    key_path.unlink()
    results = {result.component: result for result in doctor.run_diagnostics(settings)}
    assert not results["store"].passed
    assert key_path.name in results["store"].message
    assert "camera gate" not in results
