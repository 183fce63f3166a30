from pathlib import Path

import pytest

from app.settings import Settings, load_settings
from runtime.common.errors import UserError
from runtime.training.config import read_yaml
from tests.support.processes import REPOSITORY_ROOT


def test_flags_override_variables_which_override_the_file(monkeypatch):
    Path("a.yaml").write_text("port: 1\nhost: file\nmax_fps: 3")
    monkeypatch.setenv("CROSSCAM_PORT", "2")
    monkeypatch.setenv("CROSSCAM_HOST", "variable")
    settings = load_settings(Path("a.yaml"), host="flag", port=None)
    assert (settings.host, settings.port, settings.max_fps) == ("flag", 2, 3)


def test_flag_equal_to_the_default_overrides_the_file():
    Path("a.yaml").write_text("port: 1")
    default_port = Settings().port
    assert load_settings(Path("a.yaml"), port=default_port).port == default_port


def test_example_file_lists_every_default():
    path = REPOSITORY_ROOT / "configs/crosscam.yaml"
    assert read_yaml(path).keys() == Settings.model_fields.keys()
    assert load_settings(path) == Settings()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_may_be_utf8_or_utf16_with_crlf(encoding):
    Path("a.yaml").write_bytes("api_key: 0123\r\ndata: Süd\r\nport: 9000\r\n".encode(encoding))
    assert load_settings(Path("a.yaml")) == Settings(api_key="0123", data="Süd", port=9000)


@pytest.mark.parametrize(
    ("text", "expected_cause"),
    [
        ("port: many", "port is invalid"),
        ("- port", "key: value"),
        ("a: [", "not valid YAML"),
        ("api_key: a b", "spaces"),
        ("port: 1\n\thost: a", "line 2: the line contains a tab"),
        ("port:\t1", "line 1: the line contains a tab"),
        ("port: 1\t# mine", "line 1: the line contains a tab"),
        ("port:\xa01\n\nhost: a", "line 1: the line contains a no-break space"),
    ],
)
def test_invalid_file_reports_its_cause(text, expected_cause):
    Path("a.yaml").write_text(text, "utf-8")
    with pytest.raises(UserError, match=expected_cause):
        load_settings(Path("a.yaml"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_unsupported_encoding_is_reported(encoding):
    Path("a.yaml").write_text("data: Süd", encoding)
    with pytest.raises(UserError, match="save it as UTF-8"):
        load_settings(Path("a.yaml"))


def test_misspelled_variable_is_refused_with_a_suggestion(monkeypatch):
    monkeypatch.setenv("CROSSCAM_APIKEY", "k")
    with pytest.raises(UserError, match="CROSSCAM_APIKEY; did you mean api_key"):
        load_settings(None)
