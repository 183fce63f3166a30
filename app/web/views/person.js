// The view of an identity: its images, its path across cameras, and its sightings in chronological order.

import { appendQuery, getJson, patchJson, postJson } from "../lib/api.js";
import { createIcon, formatCount, h, reconcileChildren, setChildren } from "../lib/dom.js";
import { IDENTITY_EVENT_KINDS, reloadOnEvents } from "../lib/events.js";
import { hasRole } from "../lib/session.js";
import { compareStartTimes, formatDateTime, formatDay, formatTime, runPeriodically } from "../lib/time.js";
import { createBadge, createButton, createMenu, showToast } from "../components/controls.js";
import { createFilterBar, isFilterActive, parseFilter } from "../components/filters.js";
import {
  formatSightingDuration,
  getDisplayName,
  getSightingRenderState,
  hasMatchingExpired,
  MATCH_DISCLAIMER,
  openSightingDialog,
  renderCrop,
  renderSightingCrop,
  renderWatchBadge,
} from "../components/people.js";
import { renderEmptyState, renderSection } from "../components/states.js";
import { openNameDialog, openSplitDialog, openUnregisterDialog } from "./corrections.js";
import { openEraseDialog } from "./erase.js";
import { openMergeDialog } from "./merge.js";
import { openAddImagesDialog } from "./register.js";
import { createTimeline } from "./timeline.js";

const MAX_SIGHTINGS = 1000;
const ROWS_PER_PAGE = 50;

function describeWatch(identity) {
  return hasMatchingExpired(identity)
    ? "They cannot raise an alert until you add a photo of them in today's clothes."
    : `You will be alerted if they are seen before ${formatDateTime(identity.matching_expires)}.`;
}

function renderExpiryNotice(identity) {
  if (!identity.name || !hasMatchingExpired(identity)) return null;
  const since = identity.matching_expires ? ` since ${formatDateTime(identity.matching_expires)}` : "";
  return h(
    identity.watched ? "p.notice.bad" : "p.muted",
    `New sightings have not been matched to this name${since}${identity.watched ? ", and raise no alert" : ""}. `,
    "Add a photo in today's clothes, or confirm or merge a recent sighting.",
  );
}

function renderActions(identity, filter, reloadData) {
  const path = `identities/${identity.id}`;
  const createUpdateHandler = (performRequest, message) => async () => {
    await performRequest().finally(reloadData);
    showToast(message);
  };
  const renderDownloadLink = (text, file) =>
    h("a", { href: appendQuery(`v1/${path}/${file}`, filter), download: true }, text);
  const toggleWatch = createUpdateHandler(
    () => patchJson(path, { watched: !identity.watched }),
    identity.watched ? "Taken off the watchlist." : describeWatch(identity),
  );
  return [
    identity.name
      ? createButton(
          [createIcon("alerts"), identity.watched ? "Stop watching" : "Watch"],
          toggleWatch,
          identity.watched ? "" : ".primary",
        )
      : createButton("Name this person", () => openNameDialog(identity, reloadData), ".primary"),
    createMenu("Export", [
      renderDownloadLink("Report with pictures", "report.html"),
      renderDownloadLink("Sightings as CSV", "export.csv"),
    ]),
    createMenu("More", [
      identity.name && [
        createButton("Rename…", () => openNameDialog(identity, reloadData)),
        createButton("Add photos…", () => openAddImagesDialog(identity, reloadData)),
      ],
      createButton("Merge with…", () => openMergeDialog(identity)),
      identity.sighting_count && [
        createButton(
          "Hold all sightings",
          createUpdateHandler(() => postJson(`${path}/hold`, { held: true }), "Its present sightings will not expire."),
        ),
        createButton(
          "Release all holds",
          createUpdateHandler(
            () => postJson(`${path}/hold`, { held: false }, identity.version),
            "Its sightings will expire as usual.",
          ),
        ),
      ],
      identity.name && createButton("Unregister…", () => openUnregisterDialog(identity), ".harmful"),
      hasRole("admin") && createButton("Erase…", () => openEraseDialog(identity), ".harmful"),
    ]),
  ];
}

function renderProfile(identity, filter, reloadData) {
  const details = [
    identity.name ? `Person ${identity.id}` : "Unnamed",
    identity.external_id,
    formatCount(identity.sighting_count, "sighting"),
  ];
  return h(
    "header.heading.profile",
    renderCrop(identity.picture_url),
    h(
      "div.grow.lines",
      h("h1", getDisplayName(identity)),
      h("p.muted", details.filter(Boolean).join(" · ")),
      renderWatchBadge(identity),
      renderExpiryNotice(identity),
    ),
    hasRole("operator") && h("div.row", renderActions(identity, filter, reloadData)),
  );
}

function renderOriginBadge({ origin, score }) {
  if (origin === "user") return createBadge("Confirmed", ".good");
  return createBadge(score === null ? "Not checked" : `Not checked · likeness ${score.toFixed(2)}`);
}

/** `viewState` has the identity, the selected sighting ids, the highlighted sighting id, and a reload function. */
function renderSightingRow(sighting, viewState) {
  const path = `sightings/${sighting.id}`;
  const description = `${sighting.camera}, ${formatTime(sighting.start)}`;
  const renderActionButton = (text, performRequest) =>
    createButton(text, () => performRequest().finally(viewState.reload), ".quiet");
  const onchange = (event) => viewState.setSelected(sighting.id, event.target.checked);
  return h(
    "li.sighting",
    { "aria-current": sighting.id === viewState.highlightedId },
    viewState.canSplit() &&
      h("input", {
        type: "checkbox",
        "aria-label": `Select ${description}`,
        checked: viewState.selectedIds.has(sighting.id),
        onchange,
      }),
    createButton(renderSightingCrop(sighting), () => openSightingDialog(sighting), ".pick", {
      "aria-label": `Pictures of ${description}`,
    }),
    h("div.when.lines", h("strong", formatTime(sighting.start)), h("span.muted", formatDay(sighting.start))),
    h("div.grow.lines", h("strong.cut", sighting.camera), h("span.muted", formatSightingDuration(sighting))),
    h(
      "div.row.marks",
      sighting.id === viewState.highlightedId && createBadge("Your sighting", ".warn"),
      sighting.held && createBadge("On hold", ".warn"),
      sighting.monochrome && createBadge("No colour"),
      renderOriginBadge(sighting),
    ),
    hasRole("operator") &&
      h(
        "div.row.verdicts",
        sighting.origin !== "user" &&
          renderActionButton("Confirm", () => postJson(`${path}/confirm`, { identity_id: viewState.identity.id })),
        viewState.canSplit() &&
          createButton("Reject", () => openSplitDialog(viewState.identity, [sighting], viewState.reload), ".quiet"),
        renderActionButton(sighting.held ? "Release" : "Hold", () => patchJson(path, { held: !sighting.held })),
      ),
  );
}

/** Returns the first sighting, the highlighted one if any, the next one on another camera, and the last. */
function selectKeySightings(sightings, highlightedId) {
  const lastSighting = sightings.reduce((a, b) => (Date.parse(a.end) > Date.parse(b.end) ? a : b));
  const highlighted = sightings.find((sighting) => sighting.id === highlightedId);
  const nextCameraSighting =
    highlighted &&
    sightings.slice(sightings.indexOf(highlighted)).find((sighting) => sighting.camera !== highlighted.camera);
  return [
    ["First seen", sightings[0], formatDateTime(sightings[0].start)],
    highlighted && ["Your sighting", highlighted, formatDateTime(highlighted.start)],
    nextCameraSighting && ["Next camera", nextCameraSighting, formatDateTime(nextCameraSighting.start)],
    ["Last seen", lastSighting, lastSighting.open ? "In view now" : formatDateTime(lastSighting.end)],
  ]
    .filter(Boolean)
    .map(([name, sighting, timeText]) => ({ name, sighting, timeText }));
}

const renderKeySighting = ({ name, sighting, timeText }) =>
  h(
    "div.row",
    createButton(renderSightingCrop(sighting), () => openSightingDialog(sighting), ".pick", {
      "aria-label": `Pictures: ${name}`,
    }),
    h("div.lines", h("span.hint", name), h("strong.cut", sighting.camera), h("span.muted", timeText)),
  );

export async function renderPersonView({ id, params, signal }) {
  const filter = parseFilter(params);
  const profileContainer = h("div");
  const imageStrip = h("div.strip");
  const summary = h("div.ends");
  const emptyState = h("div");
  const filterBar = createFilterBar(filter, () =>
    reloadData().catch((error) => signal.aborted || showToast(error.message, { kind: "failure", persistent: true })),
  );
  const timelineChart = createTimeline(Number(params.get("at")), filterBar.setTimeRange);
  const rowList = h("ol.card.sightings");
  const truncationNotice = h(
    "p.notice",
    `These are the last ${MAX_SIGHTINGS.toLocaleString()} sightings. Set times to see earlier ones.`,
  );
  const showMoreButton = createButton("Show later sightings", showMoreRows, ".more");
  const splitButton = createButton("Split off…", () =>
    openSplitDialog(
      viewState.identity,
      sightings.filter((sighting) => viewState.selectedIds.has(sighting.id)),
      reloadData,
    ),
  );
  const pathCard = h("div.card.padded.stack", summary, timelineChart.nodes);
  const sightingsSection = renderSection(
    "Sightings",
    splitButton,
    h("p.muted", MATCH_DISCLAIMER),
    rowList,
    showMoreButton,
  );
  const imagesSection = renderSection("Registered photos", null, imageStrip);
  let sightings = [];
  let visibleRowCount = ROWS_PER_PAGE;
  let latestRequestId = 0;
  const viewState = {
    reload: reloadData,
    highlightedId: Number(params.get("at")),
    selectedIds: new Set(),
    canSplit: () => hasRole("operator") && (Boolean(viewState.identity.name) || viewState.identity.sighting_count > 1),
    setSelected(sightingId, isSelected) {
      if (isSelected) viewState.selectedIds.add(sightingId);
      else viewState.selectedIds.delete(sightingId);
      renderView();
    },
  };

  function showMoreRows() {
    visibleRowCount += ROWS_PER_PAGE;
    renderView();
  }
  function renderView() {
    const selectedCount = sightings.filter((sighting) => viewState.selectedIds.has(sighting.id)).length;
    setChildren(splitButton, `Split off ${formatCount(selectedCount, "sighting")}…`);
    splitButton.hidden = !selectedCount;
    // A new sighting must not close an open menu.
    if (!profileContainer.querySelector("[open]"))
      reconcileChildren(
        profileContainer,
        [viewState.identity],
        (identity) => renderProfile(identity, filter, reloadData),
        (identity) => [{ ...identity, last_seen: null }, hasMatchingExpired(identity), filter],
      );
    reconcileChildren(
      rowList,
      sightings.slice(0, visibleRowCount),
      (sighting) => renderSightingRow(sighting, viewState),
      (sighting) => [getSightingRenderState(sighting), viewState.canSplit()],
    );
    showMoreButton.hidden = sightings.length <= visibleRowCount;
    pathCard.hidden = !sightings.length;
    sightingsSection.hidden = !sightings.length;
    emptyState.hidden = sightings.length > 0;
    if (sightings.length) {
      reconcileChildren(summary, selectKeySightings(sightings, viewState.highlightedId), renderKeySighting, (entry) => [
        entry.timeText,
        getSightingRenderState(entry.sighting),
      ]);
      timelineChart.setSightings(sightings);
    } else if (isFilterActive(filter))
      setChildren(
        emptyState,
        renderEmptyState("search", "Not seen there at that time", "Widen the times, or clear the filters."),
      );
    else
      setChildren(
        emptyState,
        renderEmptyState("people", "Not seen yet", "Their path appears here when a camera sees them in these clothes."),
      );
  }
  async function reloadData() {
    const path = `identities/${Number(id)}`;
    const requestId = ++latestRequestId;
    const identity = await getJson(path, {}, signal);
    const [sightingPage, imagePage] = await Promise.all([
      getJson(`${path}/sightings`, { ...filter, limit: MAX_SIGHTINGS }, signal),
      getJson(`${path}/images`, {}, signal),
    ]);
    if (requestId !== latestRequestId) return;
    viewState.identity = identity;
    sightings = sightingPage.items.sort(compareStartTimes);
    visibleRowCount = Math.max(
      visibleRowCount,
      sightings.findIndex((sighting) => sighting.id === viewState.highlightedId) + ROWS_PER_PAGE,
    );
    truncationNotice.hidden = !sightingPage.next;
    imagesSection.hidden = !imagePage.items.length;
    reconcileChildren(imageStrip, imagePage.items, (image) =>
      renderCrop(image.url, `Taken ${formatDateTime(image.taken)}`),
    );
    renderView();
  }

  try {
    await reloadData();
  } catch (error) {
    if (![404, 422].includes(error.status)) throw error;
    return renderEmptyState(
      "people",
      "This person is not on record",
      "They have been erased, or their sightings have expired.",
      h("a.button", { href: "#/people" }, "See everyone"),
    );
  }
  const isRelevant = (event) =>
    [event.identity_id, event.from_identity_id, event.into_identity_id].includes(viewState.identity.id);
  reloadOnEvents([...IDENTITY_EVENT_KINDS, "watch_expired"], signal, reloadData, isRelevant);
  runPeriodically(3000, signal, () => sightings.some((sighting) => sighting.open) && reloadData());
  return [
    profileContainer,
    renderSection("Path", null, filterBar, truncationNotice, pathCard, emptyState),
    imagesSection,
    sightingsSection,
  ];
}
