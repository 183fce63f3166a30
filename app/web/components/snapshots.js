// A snapshot of an identity and its sightings, with the version that a dialog sends as a precondition.

import { getJson } from "../lib/api.js";
import { formatCount, h, reconcileChildren, setChildren } from "../lib/dom.js";
import { compareStartTimes } from "../lib/time.js";
import { getDisplayName, renderThumbnail } from "./people.js";

const MAX_SIGHTING_COUNT = 1000;

export const isPreconditionFailure = (error) => error.code === "precondition_failed";

/** Resolves to {identity, node, refreshData}. `node` lists all sightings, regardless of the view's filters. */
export async function loadIdentitySnapshot(identity) {
  const list = h("div.thumbs.small.scrolling", {
    tabindex: 0,
    role: "group",
    "aria-label": `Sightings of ${getDisplayName(identity)}`,
  });
  const countLabel = h("p.hint");
  const snapshot = { node: h("div.lines", list, countLabel), refreshData };
  async function refreshData() {
    // The identity is read first, so its version is never newer than the sightings on screen.
    const currentIdentity = await getJson(`identities/${identity.id}`);
    const { items, next } = await getJson(`identities/${identity.id}/sightings`, { limit: MAX_SIGHTING_COUNT });
    snapshot.identity = currentIdentity;
    reconcileChildren(list, items.sort(compareStartTimes), renderThumbnail, (sighting) => sighting.id);
    setChildren(
      countLabel,
      next
        ? `The last ${formatCount(MAX_SIGHTING_COUNT, "sighting")}; there are more.`
        : formatCount(items.length, "sighting"),
    );
  }
  await refreshData();
  return snapshot;
}
