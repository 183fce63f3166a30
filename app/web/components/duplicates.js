// The prompt that a dialog shows when the service rejects a duplicate identity.

import { getJson } from "../lib/api.js";
import { h, setChildren } from "../lib/dom.js";
import { createCheckboxLabel } from "./controls.js";
import { getDisplayName, renderPersonSummary } from "./people.js";

/** `renderExistingAction` renders a control that uses the existing identity. Editing `nameInput` resets the prompt. */
export function createDuplicatePrompt(nameInput, renderExistingAction) {
  const node = h("div.stack", { hidden: true });
  const differentPersonCheckbox = h("input", { type: "checkbox" });
  nameInput.addEventListener("input", () => {
    differentPersonCheckbox.checked = false;
    node.hidden = true;
  });

  /** Resolves to the error to display, which is `error` itself unless it reports a duplicate. */
  async function handleError(error) {
    if (!["name_exists", "already_registered"].includes(error.code)) return error;
    const existing = await getJson(`identities/${error.details.identity_id}`);
    setChildren(
      node,
      h("div.card.person", renderPersonSummary(existing)),
      h(
        "div.row",
        renderExistingAction(existing),
        createCheckboxLabel("This is a different person", differentPersonCheckbox),
      ),
    );
    node.hidden = false;
    return new Error(
      error.code === "name_exists"
        ? `Someone is already named ${getDisplayName(existing)}.`
        : `These photos look like ${getDisplayName(existing)}. If both are registered, sightings may take neither name and raise no alert.`,
    );
  }
  return { node, handleError, isAllowed: () => differentPersonCheckbox.checked };
}
