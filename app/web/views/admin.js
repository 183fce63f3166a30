// The admin view: API keys, webhooks and the audit log.

import { deleteResource, postJson } from "../lib/api.js";
import { createIcon, h } from "../lib/dom.js";
import { currentUser } from "../lib/session.js";
import { formatDateTime } from "../lib/time.js";
import {
  createBadge,
  createButton,
  createCheckboxLabel,
  createField,
  createNameInput,
} from "../components/controls.js";
import { openDialog, openFormDialog } from "../components/dialogs.js";
import { getPersonUrl } from "../components/people.js";
import {
  loadContent,
  loadPaginatedList,
  renderEmptyState,
  renderHeading,
  renderSection,
  renderTable,
  renderTableRow,
} from "../components/states.js";

const ROLE_DESCRIPTIONS = {
  viewer: "Viewer: watches and searches",
  operator: "Operator: also names, corrects, uploads and exports",
  admin: "Admin: also erases, and manages cameras and keys",
};

function openSecretDialog(title, secret) {
  const input = h("input.secret", { value: secret, readonly: true, onfocus: () => input.select() });
  const node = openDialog(
    title,
    h(
      "div.stack",
      createField("Secret", input, "Copy it now. It is not shown again."),
      h(
        "div.row.end",
        createButton("Done", () => node.close(), ".primary"),
      ),
    ),
  );
}

/** Lists the resources at `path`, each with a button that deletes it after a confirmation. */
function createResourceList({ path, renderDetails, emptyState, actionLabel, getWarning }, signal) {
  const node = h("div");
  function renderItem(item) {
    const deleteItem = () => deleteResource(`${path}/${item.id}`).then(reloadData);
    const confirmDeletion = () =>
      openFormDialog({
        title: `${actionLabel} ${item.name ?? "this webhook"}?`,
        content: h("p", getWarning(item)),
        action: actionLabel,
        danger: true,
        submit: deleteItem,
      });
    return h(
      "li.line",
      h("div.grow.lines", renderDetails(item)),
      createButton(`${actionLabel}…`, confirmDeletion, ".quiet.harmful"),
    );
  }
  const reloadData = () =>
    loadContent(node, () =>
      loadPaginatedList(path, { limit: null }, { list: h("ul.card"), render: renderItem, emptyState, signal }),
    );
  reloadData();
  return { node, reload: reloadData };
}

function renderKeysSection(signal) {
  const { node, reload: reloadData } = createResourceList(
    {
      path: "keys",
      renderDetails: (key) => [
        h("div.row", h("strong.cut", key.name), createBadge(key.role)),
        h("span.muted", `Made ${formatDateTime(key.created)}`),
      ],
      emptyState: renderEmptyState(
        "admin",
        "No stored keys",
        "Give each person a key of their own, so that the audit log can name them.",
      ),
      actionLabel: "Revoke",
      getWarning: (key) =>
        key.name === currentUser.name
          ? "This is your own key. You will be signed out."
          : "Whoever uses it is signed out at once.",
    },
    signal,
  );
  function openKeyDialog() {
    const nameInput = createNameInput();
    const roleSelect = h(
      "select",
      Object.entries(ROLE_DESCRIPTIONS).map(([value, text]) => h("option", { value }, text)),
    );
    async function submitKey(dialogSignal) {
      const apiKey = await postJson("keys", { name: nameInput.value, role: roleSelect.value });
      runAfterClose(dialogSignal, () => openSecretDialog(`The key for ${apiKey.name}`, apiKey.key));
      reloadData();
    }
    openFormDialog({
      title: "New key",
      content: [createField("Name", nameInput, "Who or what will use it."), createField("Role", roleSelect)],
      action: "Make key",
      submit: submitKey,
    });
  }
  return renderSection("Keys", createButton([createIcon("add"), "New key"], openKeyDialog), node);
}

const runAfterClose = (signal, callback) =>
  signal.aborted ? callback() : signal.addEventListener("abort", () => setTimeout(callback));

function renderWebhooksSection(signal) {
  const { node, reload: reloadData } = createResourceList(
    {
      path: "webhooks",
      renderDetails: (webhook) => [
        h("strong.cut", webhook.url),
        h("span.muted", webhook.events.join(", ") || "All events"),
        webhook.skipped_count > 0 && h("span.harmful", `Events skipped: ${webhook.skipped_count}`),
        webhook.failure && h("span.harmful", `Not delivered: ${webhook.failure}`),
      ],
      emptyState: renderEmptyState(
        "alerts",
        "No webhooks",
        "Add one to post alerts or other events to another system.",
      ),
      actionLabel: "Remove",
      getWarning: (webhook) => `Events are no longer posted to ${webhook.url}.`,
    },
    signal,
  );
  function openWebhookDialog() {
    const urlInput = h("input", { type: "url", required: true, placeholder: "https://192.0.2.20/crosscam" });
    const alertsOnlyCheckbox = h("input", { type: "checkbox", checked: true });
    async function submitWebhook(dialogSignal) {
      const webhook = await postJson("webhooks", {
        url: urlInput.value,
        events: alertsOnlyCheckbox.checked ? ["alert"] : [],
      });
      runAfterClose(dialogSignal, () => openSecretDialog("The secret that signs its events", webhook.secret));
      reloadData();
    }
    openFormDialog({
      title: "New webhook",
      content: [
        createField("Address", urlInput),
        createCheckboxLabel("Send alerts only, not every event", alertsOnlyCheckbox),
      ],
      action: "Add webhook",
      submit: submitWebhook,
    });
  }
  return renderSection("Webhooks", createButton([createIcon("add"), "New webhook"], openWebhookDialog), node);
}

const renderAuditRow = ({ time, key, action, identity_id, subject }) =>
  renderTableRow(
    formatDateTime(time),
    key,
    action.replaceAll("_", " ") + (identity_id && subject ? ` (${subject})` : ""),
    identity_id ? h("a", { href: getPersonUrl(identity_id) }, `Person ${identity_id}`) : subject,
  );

function renderAuditSection(signal) {
  const node = h("div.stack");
  const keyInput = h("input", { type: "search", placeholder: "Any key" });
  const actionInput = h("input", { type: "search", placeholder: "Such as export" });
  const identityInput = h("input", { type: "number", min: 1, placeholder: "Anyone" });
  function reloadData() {
    const list = h("tbody");
    const query = {
      key: keyInput.value.trim(),
      action: actionInput.value.trim().toLowerCase().replaceAll(" ", "_"),
      identity_id: identityInput.value,
      limit: 25,
    };
    const emptyState = renderEmptyState(
      "search",
      "No entries fit that",
      "Clear a filter. Names and actions must match in full.",
    );
    loadContent(node, () =>
      loadPaginatedList("audit", query, {
        list,
        container: renderTable(["Time", "Key", "Action", "Subject"], list),
        render: renderAuditRow,
        emptyState,
        signal,
      }),
    );
  }
  reloadData();
  return renderSection(
    "Audit log",
    null,
    h(
      "div.filters",
      { onchange: reloadData },
      createField("Key", keyInput),
      createField("Action", actionInput),
      createField("Person's number", identityInput),
    ),
    node,
  );
}

export async function renderAdminView({ signal }) {
  return [
    renderHeading("Admin", "Who can get in, where events go, and who did what."),
    h("div.columns.even", renderKeysSection(signal), renderWebhooksSection(signal)),
    renderAuditSection(signal),
  ];
}
