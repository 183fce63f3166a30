// The alerts view with the watchlist, and the toasts that show an alert in every view.

import { getJson } from "../lib/api.js";
import { h, reconcileChildren, setChildren } from "../lib/dom.js";
import { reloadOnEvents, subscribeToEvents } from "../lib/events.js";
import { formatDateTime, formatTime } from "../lib/time.js";
import { showToast } from "../components/controls.js";
import {
  getDisplayName,
  getPersonUrl,
  getSightingRenderState,
  MATCH_DISCLAIMER,
  renderPersonCard,
  renderSightingCrop,
} from "../components/people.js";
import { loadPaginatedList, renderEmptyState, renderHeading, renderSection } from "../components/states.js";

const MAX_ALERT_COUNT = 50;

export const unreadBadge = h("span.unread", { hidden: true });
const unreadAlerts = new Set(); // Each entry holds the identity id and the toast.

function dismissAlerts(predicate) {
  for (const alert of unreadAlerts) if (predicate(alert) && unreadAlerts.delete(alert)) alert.node.remove();
  setChildren(unreadBadge, String(unreadAlerts.size));
  unreadBadge.hidden = !unreadAlerts.size;
}

const expiryToasts = new Map(); // The toast of each expired watch, by identity id.

function dismissExpiryToast(identityId) {
  expiryToasts.get(identityId)?.remove();
  expiryToasts.delete(identityId);
}

/** The event has no name, so the toast shows the id until the identity has loaded. */
function showExpiryToast(identityId) {
  const heading = h("strong", `The watch on person ${identityId} has expired`);
  const link = h("a", { href: getPersonUrl(identityId) }, "Renew it");
  dismissExpiryToast(identityId);
  expiryToasts.set(identityId, showToast(h("div.lines", heading, link), { kind: "failure", persistent: true }));
  getJson(`identities/${identityId}`).then(
    (identity) => setChildren(heading, `The watch on ${getDisplayName(identity)} has expired`),
    () => {},
  );
}

export function subscribeToAlerts() {
  subscribeToEvents("alert", ({ identity_id, sighting_id, name, camera, time }) => {
    if (!name) return; // The identity was erased or unregistered after the alert.
    const onclick = () => dismissAlerts((candidate) => candidate === alert);
    const link = h("a", { href: getPersonUrl(identity_id, sighting_id), onclick }, "Check the sighting");
    const node = showToast(
      h("div.lines", h("strong", `Possibly ${name}`), h("span", `${camera} · ${formatTime(time)}`), link),
      {
        kind: "alert",
        persistent: true,
      },
    );
    const alert = { identity_id, node };
    for (const earlierAlert of unreadAlerts) if (earlierAlert.identity_id === identity_id) earlierAlert.node.remove();
    unreadAlerts.add(alert);
    dismissAlerts(() => unreadAlerts.size > MAX_ALERT_COUNT);
  });
  subscribeToEvents("watch_expired", ({ identity_id }) => showExpiryToast(identity_id));
  subscribeToEvents("identity_merged", (event) => {
    for (const alert of unreadAlerts)
      if (alert.identity_id === event.identity_id) alert.identity_id = event.into_identity_id;
  });
  subscribeToEvents(["identity_erased", "identity_unregistered"], (event) => {
    dismissAlerts((alert) => alert.identity_id === event.identity_id);
    dismissExpiryToast(event.identity_id);
  });
  subscribeToEvents("missed", () => {
    dismissAlerts(() => true);
    [...expiryToasts.keys()].forEach(dismissExpiryToast); // A missed event may have been an erasure.
  });
}

const renderAlertRow = ({ time, sighting }) =>
  h(
    "li.sighting",
    renderSightingCrop(sighting),
    h(
      "div.grow.lines",
      h("strong", `${sighting.origin === "user" ? "" : "Possibly "}${getDisplayName(sighting.identity)}`),
      h("span.muted", `${sighting.camera} · ${formatDateTime(time)}`),
    ),
    h("a.button", { href: getPersonUrl(sighting.identity.id, sighting.id) }, "Check"),
  );

export async function renderAlertsView({ signal }) {
  const list = h("ol.card.sightings");
  const noAlertsState = renderEmptyState(
    "alerts",
    "No alerts",
    "When someone on the watchlist is seen, it shows here and on every view.",
  );
  async function reloadAlerts() {
    const { items } = await getJson("alerts", { limit: MAX_ALERT_COUNT }, signal);
    reconcileChildren(list, items, renderAlertRow, (alert) => getSightingRenderState(alert.sighting));
    list.hidden = !items.length;
    noAlertsState.hidden = items.length > 0;
  }
  const emptyState = renderEmptyState(
    "people",
    "Nobody is being watched",
    "Open a person who has a name, and choose Watch.",
    h("a.button", { href: "#/people?named=true" }, "See named people"),
  );
  const watchlist = h("div.stack");
  async function reloadWatchlist() {
    const options = { list: h("div.people"), render: renderPersonCard, emptyState, signal };
    setChildren(watchlist, await loadPaginatedList("identities", { watched: true }, options));
  }
  await Promise.all([reloadWatchlist(), reloadAlerts()]);
  dismissAlerts(() => true);
  reloadOnEvents(["alert", "identity_split"], signal, reloadAlerts);
  reloadOnEvents(["watch_expired", "identity_changed"], signal, reloadWatchlist);
  return [
    renderHeading("Alerts", MATCH_DISCLAIMER),
    h(
      "div.columns",
      renderSection("Recent alerts", null, list, noAlertsState),
      renderSection("Watchlist", null, watchlist),
    ),
  ];
}
