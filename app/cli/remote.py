"""The logic of `crosscam register`, `register-folder` and `search`, which call a running service."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from app.settings import Settings
from crosscam_client import (
    APIError,
    Client,
    CrosscamError,
    ForbiddenError,
    Identity,
    Mode,
    SearchResult,
    TransportError,
)
from runtime.common.errors import UserError

DUPLICATE_CODES = ("name_exists", "already_registered")


class RegistrationOutcome(NamedTuple):
    name: str
    message: str
    is_registered: bool


@contextmanager
def open_client(settings: Settings) -> Iterator[Client]:
    """Yield a client for the service. Within the context, its exceptions are raised as UserError."""
    if settings.api_key is None:
        raise UserError("set CROSSCAM_API_KEY to the key that `crosscam serve` showed at its first start")
    try:
        with Client(settings.service_url, settings.api_key.get_secret_value()) as client:
            yield client
    except CrosscamError as error:
        raise UserError(_describe_error(error)) from None


def _describe_error(error: Exception) -> str:
    if isinstance(error, TransportError):
        return f"{error}; start `crosscam serve` or pass --url"
    if isinstance(error, APIError) and error.code in DUPLICATE_CODES:
        cause, _, _ = error.message.partition(";")  # The remainder is advice for REST callers.
        identity_id = error.details["identity_id"]
        return f"{cause}; pass --add-to {identity_id} to `register`, or --allow-duplicate for a different person"
    return str(error)


def register_person(
    client: Client,
    name: str,
    image_paths: Sequence[Path],
    *,
    identity_id: int | None = None,
    box: str | None = None,
    mode: Mode = "auto",
    external_id: str | None = None,
    capture_time: str | None = None,
    allow_duplicate: bool = False,
) -> Identity:
    """Register `name`, or add the images to `identity_id`, which must have that name."""
    if identity_id is not None:
        if external_id or allow_duplicate:
            raise UserError("--add-to cannot be combined with --external-id or --allow-duplicate")
        stored_name = client.get_identity(identity_id).name
        if (stored_name or "").casefold() != name.strip().casefold():
            raise UserError(f"--add-to {identity_id} is {stored_name or 'unnamed'}, not {name}")
        return client.add_images(identity_id, image_paths, taken=capture_time, box=box, mode=mode)
    try:
        return client.register_identity(
            name,
            image_paths,
            external_id=external_id,
            allow_duplicate=allow_duplicate,
            taken=capture_time,
            box=box,
            mode=mode,
        )
    except APIError as error:
        if error.code not in DUPLICATE_CODES:
            raise
        raise UserError(_describe_error(error), error.code) from None


def format_registration(identity: Identity) -> str:
    summary = f"Registered {identity.name} as identity {identity.id}. Sightings named: {identity.sighting_count}."
    if identity.matching_expires:
        return f"{summary} Sightings that start after {identity.raw['matching_expires']} need a newer enrollment image."
    return summary


def register_people(
    client: Client, directory: Path, mode: Mode, allow_duplicate: bool = False
) -> Iterator[RegistrationOutcome]:
    """Register each subdirectory of `directory` under its name. Each registration is atomic."""
    from runtime.common.images import list_images

    person_directories = sorted(
        path for path in directory.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX"))
    )
    if not person_directories:
        raise UserError(f"{directory} must contain a directory of images for each person")
    for person_directory in person_directories:
        decoded_name = os.fsencode(person_directory.name).decode(errors="replace")
        name = unicodedata.normalize("NFC", decoded_name).strip()
        if existing_identity := next(client.iter_identities(name=name), None):
            yield RegistrationOutcome(name, f"skipped, as identity {existing_identity.id} has that name", True)
            continue
        try:
            identity = client.register_identity(
                name, list_images(person_directory), mode=mode, allow_duplicate=allow_duplicate
            )
        except ForbiddenError:
            raise  # Every other registration would fail too.
        except (CrosscamError, UserError) as error:
            yield RegistrationOutcome(name, f"not registered: {_describe_error(error)}", False)
        else:
            yield RegistrationOutcome(name, f"registered as identity {identity.id}", True)


def format_search_result(result: SearchResult) -> str:
    if not result.people:
        return "No person was detected in the image."
    lines = []
    for person in result.people:
        lines.append("Person at " + ",".join(f"{coordinate:.0f}" for coordinate in person.box or ()))
        if not person.matches:
            lines.append("  no matches")
        for match in person.matches:
            name = match.identity.name or "unnamed"
            confidence = "confident" if match.confident else "not confident"
            lines.append(f"  identity {match.identity.id} ({name}): {match.score:.2f}, {confidence}")
            for sighting in match.sightings:
                lines.append(f"    {sighting.raw['start']} to {sighting.raw['end']}  {sighting.camera}")
    return "\n".join(lines)
