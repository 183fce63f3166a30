"""Routes for API keys, webhooks and the audit log."""

from typing import Annotated

from fastapi import Query

from app.api.auth import ADMIN
from app.api.dependencies import AppContextDependency, RequestContextDependency, create_router
from app.api.schemas import administration as schemas
from app.api.schemas import requests
from app.api.schemas.requests import PathId
from app.notifications.webhooks import check_webhook_url
from gallery.records import SightingFilter
from gallery.repositories import api_keys, audit_log, webhooks

router = create_router("administration")


@router.post("/keys", operation_id="create_key", status_code=201, openapi_extra=ADMIN)
def create_key(
    body: requests.KeyCreate, context: AppContextDependency, caller: RequestContextDependency
) -> schemas.CreatedKey:
    """Only this response contains the key's secret."""
    with context.gallery.write_transaction() as connection:
        key, secret = api_keys.create_key(connection, body.name, body.role, caller.actor)
    return schemas.build_created_key(key, secret)


@router.get("/keys", operation_id="list_keys", openapi_extra=ADMIN)
def list_keys(context: AppContextDependency) -> schemas.KeyPage:
    with context.gallery.read_transaction() as connection:
        return schemas.KeyPage(items=[schemas.build_key(key) for key in api_keys.list_keys(connection)])


@router.delete("/keys/{id}", operation_id="revoke_key", status_code=204, openapi_extra=ADMIN)
def revoke_key(key_id: PathId, context: AppContextDependency, caller: RequestContextDependency) -> None:
    """The key's sessions and streams end too."""
    with context.gallery.write_transaction() as connection:
        api_keys.revoke_key(connection, key_id, caller.actor)


@router.post("/webhooks", operation_id="create_webhook", status_code=201, openapi_extra=ADMIN)
def create_webhook(
    body: requests.WebhookCreate, context: AppContextDependency, caller: RequestContextDependency
) -> schemas.CreatedWebhook:
    """Post future events to `url`. Only this response contains the secret that signs them."""
    check_webhook_url(body.url)
    with context.gallery.write_transaction() as connection:
        webhook = webhooks.create_webhook(connection, body.url, list(body.events))
        audit_log.record_action(connection, caller.actor, "add_webhook", subject=str(webhook.id))
    return schemas.build_created_webhook(webhook)


@router.get("/webhooks", operation_id="list_webhooks", openapi_extra=ADMIN)
def list_webhooks(context: AppContextDependency) -> schemas.WebhookPage:
    with context.gallery.read_transaction() as connection:
        stored_webhooks = webhooks.list_webhooks(connection)
    return schemas.WebhookPage(items=[schemas.build_webhook(webhook) for webhook in stored_webhooks])


@router.delete("/webhooks/{id}", operation_id="remove_webhook", status_code=204, openapi_extra=ADMIN)
def remove_webhook(webhook_id: PathId, context: AppContextDependency, caller: RequestContextDependency) -> None:
    with context.gallery.write_transaction(erasing=True) as connection:
        webhooks.delete_webhook(connection, webhook_id)
        audit_log.record_action(connection, caller.actor, "remove_webhook", subject=str(webhook_id))


@router.get("/audit", operation_id="list_audit_entries", openapi_extra=ADMIN)
def list_audit_entries(
    query: Annotated[requests.AuditListQuery, Query()], context: AppContextDependency
) -> schemas.AuditEntryPage:
    """Which key searched for, viewed, exported, changed or erased which identity. Last stored first."""
    context.audit_buffer.flush_entries()
    time_filter = SightingFilter(None, query.since, query.until)
    with context.gallery.read_transaction() as connection:
        entries = audit_log.list_entries(
            connection, query.build_page(), time_filter, query.identity_id, key=query.key, action=query.action
        )
    return schemas.AuditEntryPage.paginate_items([schemas.build_audit_entry(entry) for entry in entries], query.limit)
