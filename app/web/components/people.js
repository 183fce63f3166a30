// Components and formatters for identities and sightings.

import { toRelativeUrl } from "../lib/api.js";
import { createIcon, formatCount, h } from "../lib/dom.js";
import { formatDateTime, formatDuration, formatShortDateTime } from "../lib/time.js";
import { createBadge } from "./controls.js";
import { openDialog } from "./dialogs.js";

export const MATCH_DISCLAIMER = "crosscam matches clothes and build, not faces. A match is a lead for you to check.";

export const getDisplayName = (identity) => identity.name ?? `Person ${identity.id}`;
export const getPersonUrl = (id, sightingId) => `#/people/${id}${sightingId ? `?at=${sightingId}` : ""}`;
export const getSearchUrl = (sightingId) => `#/search?sighting=${sightingId}`;
export const formatSightingDuration = (sighting) =>
  sighting.open ? "in view now" : formatDuration(sighting.start, sighting.end);

/** The state for `reconcileChildren`. It omits the end of an open sighting, which changes but is not displayed. */
export const getSightingRenderState = (sighting) => ({
  ...sighting,
  end: sighting.open || sighting.end,
  score: sighting.score?.toFixed(2),
});

export function renderCrop(url, alt = "") {
  const renderPlaceholder = () => h("span.crop.blank", createIcon("people"));
  const onerror = (event) => event.target.replaceWith(renderPlaceholder());
  return url ? h("img.crop", { loading: "lazy", src: toRelativeUrl(url), alt, onerror }) : renderPlaceholder();
}

/** Renders the middle crop, since the first often shows a person who is only partly in the frame. */
export const renderSightingCrop = (sighting, alt) =>
  renderCrop(sighting.crop_urls[Math.floor(sighting.crop_urls.length / 2)], alt);

const renderCaption = (sighting) => [
  h("strong.cut", { title: sighting.camera }, sighting.camera),
  h("span.muted.cut", formatShortDateTime(sighting.start)),
];

export const renderThumbnail = (sighting) =>
  h("figure.thumb", renderSightingCrop(sighting), h("figcaption", renderCaption(sighting)));

export const renderSightingCard = (sighting) =>
  h(
    "a.thumb",
    {
      href: getSearchUrl(sighting.id),
      "aria-label": `Find ${getDisplayName(sighting.identity)}, ${sighting.camera}, ${formatShortDateTime(sighting.start)}`,
    },
    renderSightingCrop(sighting),
    sighting.identity.name && h("span.tag.cut", sighting.identity.name),
    renderCaption(sighting),
  );

export const hasMatchingExpired = (identity) => !(Date.parse(identity.matching_expires) > Date.now());

export function renderWatchBadge(identity) {
  if (!identity.watched) return null;
  return hasMatchingExpired(identity)
    ? createBadge("Watch expired", ".bad")
    : createBadge(`Watched until ${formatShortDateTime(identity.matching_expires)}`, ".warn");
}

export function renderPersonSummary(identity) {
  const sightingSummary = identity.last_seen
    ? `${formatCount(identity.sighting_count, "sighting")} · last ${formatShortDateTime(identity.last_seen)}`
    : "Not seen yet";
  return [
    renderCrop(identity.picture_url),
    h(
      "span.lines",
      h("strong.cut", getDisplayName(identity)),
      h("span.muted", sightingSummary),
      renderWatchBadge(identity),
    ),
  ];
}

export const renderPersonCard = (identity) =>
  h("a.card.person", { href: getPersonUrl(identity.id) }, renderPersonSummary(identity));

export function openSightingDialog(sighting) {
  openDialog(
    sighting.camera,
    h(
      "div.stack",
      h("p.muted", `${formatDateTime(sighting.start)} · ${formatSightingDuration(sighting)}`),
      h("img.frame", { src: toRelativeUrl(sighting.frame_url), alt: "The whole view at the start of the sighting" }),
      h(
        "div.strip",
        sighting.crop_urls.map((url) => renderCrop(url, "The person in this sighting")),
      ),
      h(
        "div.row.end",
        h("a.button.primary", { href: getSearchUrl(sighting.id) }, createIcon("search"), "Search for this person"),
      ),
    ),
    ".wide",
  );
}
