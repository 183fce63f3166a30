"""Settings. Flags override CROSSCAM_* environment variables, which override a YAML file."""

import difflib
import os
import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from app.log_config import LogFormat
from runtime.common.errors import UserError
from runtime.device import DeviceChoice
from runtime.model_registry import DEFAULT_MODELS
from runtime.training.config import read_yaml

ENV_PREFIX = "CROSSCAM_"
FILE_VALUES_KEYWORD = "file_values"  # The constructor's keyword for the YAML file's values. It is not a setting.
LOOPBACK_BY_WILDCARD_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
MQTT_URL_PATTERN = re.compile(r"mqtts?://([!$-.0-9:;=@A-Z^-z~]*@)?(\[[\da-fA-F:]+\]|[\w.-]+)(:\d{1,5})?/?")

Score = Annotated[float, Field(gt=0, lt=1)]
ExpandedPath = Annotated[Path, BeforeValidator(lambda path: os.path.expanduser(str(path)))]  # noqa: PTH111


class Settings(BaseSettings):
    """The field names are the public names. configs/crosscam.yaml documents each setting."""

    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, extra="forbid", frozen=True)

    data: ExpandedPath = Path("crosscam-data")
    store: SecretStr | None = None
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8000, ge=0, le=65535)
    url: str | None = None
    api_key: SecretStr | None = None
    tls_cert: ExpandedPath | None = None
    tls_key: ExpandedPath | None = None
    allow_plain_http: bool = False
    show_first_key: bool = True
    log_format: LogFormat = "text"
    device: DeviceChoice = "auto"
    detector: str = DEFAULT_MODELS["detector"]
    reid: str = DEFAULT_MODELS["reid"]
    threads: int | None = Field(default=None, ge=1, le=1024)
    ray: str | None = Field(default=None, min_length=1)
    cameras_per_worker: int = Field(default=4, ge=1, le=256)
    max_fps: float = Field(default=10, ge=1, le=240)
    min_score: Score = 0.45
    min_height: float | None = Field(default=None, ge=10)
    link_score: Score | None = None
    name_score: Score | None = None
    reach_hours: float = Field(default=12, gt=0, le=24 * 365)
    retention_days: float = Field(default=30, ge=0, le=36_500)
    audit_days: float = Field(default=365, gt=0, le=36_500)
    max_disk_gb: float | None = Field(default=None, gt=0, le=1e6)
    min_free_gb: float | None = Field(default=None, ge=0, le=1e6)
    alert_seconds: float = Field(default=300, ge=0, le=1e7)
    mqtt_url: SecretStr | None = None
    mqtt_topic: str = Field(default="crosscam", pattern=r"^[^#+$\x00][^#+\x00]*$", max_length=200)

    @property
    def store_url(self) -> str | None:
        return self.store.get_secret_value() if self.store else None

    @property
    def service_url(self) -> str:
        """The base URL at which browsers and commands reach the service."""
        if self.url:
            return self.url.rstrip("/")
        scheme = "https" if self.tls_cert else "http"
        host = LOOPBACK_BY_WILDCARD_ADDRESS.get(self.host, self.host)
        url_host = f"[{host}]" if ":" in host else host
        return f"{scheme}://{url_host}:{self.port}"

    @property
    def uses_https(self) -> bool:
        """Whether users reach the service over TLS, directly or through a proxy."""
        return self.service_url.lower().startswith("https://")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """In order of precedence: keyword arguments, environment variables, and the values of the YAML file."""
        keyword_values = dict(init_settings())
        file_values = keyword_values.pop(FILE_VALUES_KEYWORD, {})
        keyword_source = InitSettingsSource(settings_cls, keyword_values)
        file_source = InitSettingsSource(settings_cls, file_values)
        return keyword_source, env_settings, file_source

    # These messages omit the value, which is a secret.

    @field_validator("mqtt_url")
    @classmethod
    def _validate_mqtt_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url:
            text = url.get_secret_value()
            if not MQTT_URL_PATTERN.fullmatch(text) or urlsplit(text).port == 0:
                raise ValueError("must be mqtt[s]://[user:password@]host[:port], with symbols in a password %-encoded")
        return url

    @field_validator("api_key")
    @classmethod
    def _validate_api_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not re.fullmatch(r"[!-~]+", key.get_secret_value()):
            raise ValueError("must be ASCII, not empty, and without spaces")
        return key


def load_settings(config_path: Path | None, **flags: Any) -> Settings:
    """Combine `flags`, the environment and the YAML file at `config_path`. A value of None counts as not set.

    Raises UserError for an unknown or invalid setting.
    """
    file_values = read_yaml(config_path) if config_path else {}
    for key in file_values:
        _check_setting_name(str(key), f"'{key}' in {config_path}")
    for variable in os.environ:
        if variable.startswith(ENV_PREFIX):
            _check_setting_name(variable.removeprefix(ENV_PREFIX).lower(), variable)
    keyword_values = _drop_none_values(flags)
    keyword_values[FILE_VALUES_KEYWORD] = _drop_none_values(file_values)
    try:
        return Settings(**keyword_values)
    except ValidationError as error:
        causes = [f"the setting {detail['loc'][0]} is invalid: {detail['msg']}" for detail in error.errors()]
        raise UserError("; ".join(causes)) from None


def _drop_none_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _check_setting_name(name: str, source_description: str) -> None:
    if name in Settings.model_fields:
        return
    if similar_names := difflib.get_close_matches(name.lower(), Settings.model_fields, 1):
        hint = f"did you mean {similar_names[0]}?"
    else:
        hint = f"the settings are {', '.join(Settings.model_fields)}"
    raise UserError(f"unknown setting {source_description}; {hint}")
