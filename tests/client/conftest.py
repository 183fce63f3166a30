import socket
import threading

import pytest
import uvicorn

from app.api.factory import open_app
from app.settings import Settings
from crosscam_client import Client
from runtime.common.records import Camera
from tests.support.processes import API_KEY


@pytest.fixture(scope="module")
def service_url(models, video_directory, tmp_path_factory):
    """Run the service in this process, on a loopback port, with one paused camera that plays a file."""
    settings = Settings(data=tmp_path_factory.mktemp("client") / "data", api_key=API_KEY, device="cpu")
    camera = Camera(name="door", url=str(video_directory / "hall.mp4"), paused=True)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("app.api.factory.load_models", lambda _: models)
        with open_app(settings, [camera]) as app, socket.create_server(("127.0.0.1", 0)) as listener:
            monkeypatch.undo()
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            app.state.context.shutdown_event.set()
            server.should_exit = True
            thread.join()


@pytest.fixture
def client(service_url):
    with Client(service_url, API_KEY) as client:
        yield client
