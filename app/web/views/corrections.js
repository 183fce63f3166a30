// Dialogs for irreversible changes to an identity. Each shows the affected sightings and asks for confirmation.

import { getJson, patchJson, postJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { IDENTITY_EVENT_KINDS, reloadOnEvents } from "../lib/events.js";
import { navigateTo } from "../lib/navigation.js";
import { createButton, createField, createNameInput, showToast } from "../components/controls.js";
import { openFormDialog } from "../components/dialogs.js";
import { createDuplicatePrompt } from "../components/duplicates.js";
import { getDisplayName, getPersonUrl, renderThumbnail } from "../components/people.js";
import { isPreconditionFailure, loadIdentitySnapshot } from "../components/snapshots.js";
import { openComparisonDialog } from "./merge.js";

export async function openNameDialog(identity, onDone) {
  const input = createNameInput(identity.name);
  const path = `identities/${identity.id}`;
  const snapshot = identity.name ? { identity } : await loadIdentitySnapshot(identity);
  const duplicatePrompt = createDuplicatePrompt(input, (existing) =>
    createButton(
      `Merge with ${getDisplayName(existing)}…`,
      () => openComparisonDialog([existing, identity], dialog),
      ".primary",
    ),
  );
  async function saveName() {
    try {
      await patchJson(
        path,
        { name: input.value, allow_duplicate: duplicatePrompt.isAllowed() },
        snapshot.identity.version,
      );
    } catch (error) {
      if (!isPreconditionFailure(error)) throw await duplicatePrompt.handleError(error);
      if (snapshot.refreshData) await snapshot.refreshData();
      else snapshot.identity = await getJson(path);
      throw new Error(
        snapshot.identity.name
          ? `Someone else has just changed this person, who is now named ${snapshot.identity.name}. Save again to replace that name.`
          : "Their sightings have changed. Check them, then confirm again.",
      );
    }
    await onDone();
  }
  const warning = h(
    "p",
    "Naming confirms every sighting below as this person. If one shows someone else, cancel and reject it first.",
  );
  const dialog = openFormDialog({
    title: identity.name ? "Rename" : "Name this person",
    content: [createField("Name", input), duplicatePrompt.node, !identity.name && [warning, snapshot.node]],
    action: identity.name ? "Save name" : "Confirm and name",
    submit: saveName,
    wide: !identity.name,
  });
  if (identity.name) return;
  // Adopt the new version when only the sightings changed. A concurrent rename must still fail the precondition.
  async function refreshSightings() {
    const displayedIdentity = snapshot.identity;
    await snapshot.refreshData();
    if (snapshot.identity.name !== displayedIdentity.name) snapshot.identity = displayedIdentity;
  }
  reloadOnEvents(IDENTITY_EVENT_KINDS, dialog.signal, refreshSightings, (event) =>
    [event.identity_id, event.from_identity_id].includes(identity.id),
  );
}

function rethrowWithExplanation(error) {
  if (!isPreconditionFailure(error)) throw error;
  throw new Error("This person has changed since you opened this dialog. Cancel, check them, and try again.");
}

export function openSplitDialog(identity, sightings, onDone) {
  const isSingleSighting = sightings.length === 1;
  openFormDialog({
    title: isSingleSighting ? "Is this someone else?" : `Split off ${sightings.length} sightings?`,
    content: [
      h("div.thumbs.small.scrolling", sightings.map(renderThumbnail)),
      h(
        "p",
        `${isSingleSighting ? "This sighting leaves" : "These sightings leave"} ${getDisplayName(identity)} for a new, unnamed person.`,
        !identity.name && " The sightings that stay are confirmed as one person.",
      ),
    ],
    action: isSingleSighting ? "Reject sighting" : "Split off",
    danger: true,
    async submit() {
      const body = { sighting_ids: sightings.map((sighting) => sighting.id) };
      const newIdentity = await postJson(`identities/${identity.id}/split`, body, identity.version).catch(
        rethrowWithExplanation,
      );
      showToast(["Moved to ", h("a", { href: getPersonUrl(newIdentity.id) }, getDisplayName(newIdentity)), "."]);
      await onDone();
    },
  });
}

export function openUnregisterDialog(identity) {
  openFormDialog({
    title: `Unregister ${identity.name}?`,
    content: h(
      "p",
      "Their name, details and registered photos are erased, and they leave the watchlist. Their sightings stay, unnamed.",
    ),
    action: "Unregister",
    danger: true,
    async submit() {
      await postJson(`identities/${identity.id}/unregister`, undefined, identity.version).catch(rethrowWithExplanation);
      navigateTo(identity.sighting_count ? getPersonUrl(identity.id) : "#/people");
      showToast("The name and photos are erased.");
    },
  });
}
