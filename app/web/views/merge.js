// The merge dialogs: select a second identity, compare the sightings of both, and merge them.

import { getJson, postJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { navigateTo } from "../lib/navigation.js";
import { createButton, createField, showToast } from "../components/controls.js";
import { openDialog, openFormDialog } from "../components/dialogs.js";
import { getDisplayName, getPersonUrl, renderPersonSummary } from "../components/people.js";
import { loadContent, renderEmptyState } from "../components/states.js";
import { isPreconditionFailure, loadIdentitySnapshot } from "../components/snapshots.js";

const CANDIDATE_COUNT = 8;

async function listSimilarIdentities(identity) {
  const { items } = await getJson(`identities/${identity.id}/candidates`, { k: CANDIDATE_COUNT });
  return items.map((candidate) => candidate.identity);
}

async function findIdentitiesByNameOrId(text) {
  const nameMatches = (await getJson("identities", { containing: text, limit: CANDIDATE_COUNT })).items;
  const identityId = text.match(/^(?:person )?(\d{1,15})$/i)?.[1];
  const idMatch = identityId && (await getJson(`identities/${identityId}`).catch(() => null));
  return idMatch ? [idMatch, ...nameMatches] : nameMatches;
}

/** Show two identities side by side, and merge them. `parentDialog` is the dialog that this one replaces. */
export async function openComparisonDialog(identities, parentDialog) {
  const snapshots = await Promise.all(identities.map(loadIdentitySnapshot));
  if (!parentDialog.open) return;
  parentDialog.close();
  const [identity, otherIdentity] = snapshots.map((snapshot) => snapshot.identity);
  const targetIdentity = otherIdentity.name && !identity.name ? otherIdentity : identity;
  const comparisonDialog = openFormDialog({
    title: "Are these the same person?",
    content: [
      h(
        "div.pair",
        [identity, otherIdentity].map((item, index) =>
          h("div.lines", h("h3.cut", getDisplayName(item)), snapshots[index].node),
        ),
      ),
      h(
        "p",
        `They become one person, ${getDisplayName(targetIdentity)}. That confirms the sightings that move, and all those without a name.`,
      ),
    ],
    action: "Merge",
    wide: true,
    async submit() {
      const body = { identity_id: otherIdentity.id, version: otherIdentity.version };
      const mergedIdentity = await postJson(`identities/${identity.id}/merge`, body, identity.version).catch(
        async (error) => {
          if (!isPreconditionFailure(error)) throw error;
          await openComparisonDialog([identity, otherIdentity], comparisonDialog);
          showToast("Nothing was merged, because one of them changed. Check them again.");
        },
      );
      if (!mergedIdentity) return;
      navigateTo(getPersonUrl(mergedIdentity.id));
      showToast("Merged.");
    },
  });
}

export function openMergeDialog(identity) {
  const resultContainer = h("div");
  const searchInput = h("input", { type: "search", oninput: () => loadContent(resultContainer, renderCandidates) });
  const selectionDialog = openDialog(
    `Merge ${getDisplayName(identity)} with…`,
    h(
      "div.stack",
      createField("Name or number", searchInput, "With this empty, those who look most alike come first."),
      resultContainer,
    ),
    ".wide",
  );
  async function renderCandidates() {
    const text = searchInput.value.trim();
    const candidates = (await (text ? findIdentitiesByNameOrId(text) : listSimilarIdentities(identity))).filter(
      (candidate) => candidate.id !== identity.id,
    );
    if (!candidates.length)
      return renderEmptyState("people", "Nobody else was found", "Type part of a name, or a person's number.");
    return h(
      "div.people",
      candidates.map((candidate) =>
        createButton(
          renderPersonSummary(candidate),
          () => openComparisonDialog([identity, candidate], selectionDialog),
          ".card.person",
        ),
      ),
    );
  }
  loadContent(resultContainer, renderCandidates);
}
