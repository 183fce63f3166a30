// The dialog that erases an identity, optionally with other identities that may be the same person.

import { deleteResource, getJson } from "../lib/api.js";
import { formatCount, h, setChildren } from "../lib/dom.js";
import { navigateTo } from "../lib/navigation.js";
import { createBadge, createCheckboxLabel, showToast } from "../components/controls.js";
import { openFormDialog } from "../components/dialogs.js";
import { getDisplayName, renderCrop, renderThumbnail } from "../components/people.js";
import { isPreconditionFailure } from "../components/snapshots.js";

const CANDIDATE_COUNT = 10;
const THUMBNAIL_COUNT = 8;

function renderCandidate({ identity, score, confident, sightings }, selectedIds, onChange) {
  function onchange(event) {
    if (event.target.checked) selectedIds.add(identity.id);
    else selectedIds.delete(identity.id);
    onChange();
  }
  const checkbox = h("input", { type: "checkbox", checked: selectedIds.has(identity.id), onchange });
  return h(
    "div.lines",
    h(
      "div.row",
      createCheckboxLabel(
        h("span.cut", `${getDisplayName(identity)} · ${formatCount(identity.sighting_count, "sighting")}`),
        checkbox,
      ),
      confident && createBadge("Probably the same person", ".warn"),
      h("span.hint", `Likeness ${score.toFixed(2)}`),
    ),
    h(
      "div.thumbs.small",
      sightings.length ? sightings.slice(0, THUMBNAIL_COUNT).map(renderThumbnail) : renderCrop(identity.picture_url),
    ),
  );
}

export async function openEraseDialog({ id }) {
  const path = `identities/${id}`;
  const summary = h("p");
  const candidateList = h("div.stack");
  const selectedIds = new Set();
  let identity;
  let candidates;
  const listSelectedIdentities = () =>
    candidates.map((candidate) => candidate.identity).filter(({ id }) => selectedIds.has(id));

  function renderSummary() {
    const sightingCount = [identity, ...listSelectedIdentities()].reduce((sum, item) => sum + item.sighting_count, 0);
    setChildren(
      summary,
      `This erases their name, photos and ${formatCount(sightingCount, "sighting")} with all pictures, those on hold too. It cannot be undone.`,
    );
  }
  async function refreshData() {
    const [currentIdentity, candidatePage] = await Promise.all([
      getJson(path),
      getJson(`${path}/candidates`, { k: CANDIDATE_COUNT }),
    ]);
    identity = currentIdentity;
    candidates = candidatePage.items;
    setChildren(
      candidateList,
      candidates.length && [
        h("p", "The same person may also be stored under these. Tick each one that shows them, or it stays findable."),
        h(
          "div.stack.scrolling",
          { role: "group", "aria-label": "Look-alikes" },
          candidates.map((candidate) => renderCandidate(candidate, selectedIds, renderSummary)),
        ),
      ],
    );
    renderSummary();
  }
  async function eraseIdentities() {
    const query = new URLSearchParams(
      listSelectedIdentities().map(({ id, version }) => ["include", `${id}:${version}`]),
    );
    try {
      await deleteResource(`${path}?${query}`, identity.version);
    } catch (error) {
      if (!isPreconditionFailure(error) && ![404, 409].includes(error.status)) throw error;
      await refreshData();
      throw new Error("Nothing was erased, because the records have changed. Check them, then erase again.");
    }
    const unselectedMatches = candidates.filter(
      (candidate) => candidate.confident && !selectedIds.has(candidate.identity.id),
    );
    navigateTo("#/people");
    showToast(
      unselectedMatches.length
        ? `Erased. You kept ${formatCount(unselectedMatches.length, "close look-alike")}.`
        : "Erased.",
    );
  }

  await refreshData();
  openFormDialog({
    title: `Erase ${getDisplayName(identity)}?`,
    content: [
      h("div.row", renderCrop(identity.picture_url), h("div.grow", summary)),
      candidateList,
      h("p.muted", "The file of a failed or cancelled recording that shows them is deleted too."),
      h("p.muted", "Backups and exported files keep their copies."),
    ],
    action: "Erase for good",
    danger: true,
    wide: true,
    submit: eraseIdentities,
  });
}
