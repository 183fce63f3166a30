"""Response bodies of the session, key, webhook and audit routes."""

from pydantic import BaseModel, Field

from app.api.schemas.responses import Page, Timestamp
from gallery.repositories import audit_log, webhooks
from gallery.repositories.api_keys import ApiKey, Role
from runtime.common.redaction import redact_url


class Caller(BaseModel):
    name: str
    role: Role


class Key(Caller):
    id: int
    created: Timestamp


class KeyPage(Page[Key]):
    pass


class CreatedKey(Key):
    key: str = Field(description="The secret, which is returned only once")


class Webhook(BaseModel):
    id: int
    url: str = Field(description="With its password redacted")
    events: list[str]
    failure: str | None = Field(description="Why the next event has not been delivered")
    skipped_count: int = Field(description="Events that the receiver rejected, plus the gaps in the change log")


class WebhookPage(Page[Webhook]):
    pass


class CreatedWebhook(Webhook):
    secret: str = Field(description="The signing secret, which is returned only once")


class AuditEntry(BaseModel):
    id: int
    time: Timestamp
    key: str = Field(description="The name of the caller's API key")
    action: str
    identity_id: int | None
    subject: str | None = Field(description="A camera, key or webhook, or the query of a search")


class AuditEntryPage(Page[AuditEntry]):
    pass


def build_caller(key: ApiKey) -> Caller:
    return Caller(name=key.name, role=key.role)


def build_key(key: ApiKey) -> Key:
    """`key` must be a stored key: the configured key has neither an id nor a creation time."""
    assert key.id is not None
    assert key.created is not None
    return Key(name=key.name, role=key.role, id=key.id, created=key.created)


def build_created_key(key: ApiKey, secret: str) -> CreatedKey:
    return CreatedKey(**dict(build_key(key)), key=secret)


def build_webhook(webhook: webhooks.Webhook) -> Webhook:
    return Webhook(
        id=webhook.id,
        url=redact_url(webhook.url),
        events=webhook.events,
        failure=webhook.failure,
        skipped_count=webhook.skipped_count,
    )


def build_created_webhook(webhook: webhooks.Webhook) -> CreatedWebhook:
    return CreatedWebhook(**dict(build_webhook(webhook)), secret=webhook.secret)


def build_audit_entry(entry: audit_log.AuditEntry) -> AuditEntry:
    return AuditEntry(
        id=entry.id,
        time=entry.time,
        key=entry.key,
        action=entry.action,
        identity_id=entry.identity_id,
        subject=entry.subject,
    )
