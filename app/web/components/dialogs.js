// Modal dialogs. The browser traps the focus inside them, and closes them on Escape.

import { createIcon, h } from "../lib/dom.js";
import { createButton, createForm } from "./controls.js";

/** The dialog's `signal` aborts when it closes. */
export function openDialog(title, content, classes = "") {
  const opener = document.activeElement.closest("details")?.firstChild ?? document.activeElement;
  const abortController = new AbortController();
  const closeButton = createButton(createIcon("close"), () => node.close(), ".quiet.square", { "aria-label": "Close" });
  const node = h(
    `dialog${classes}`,
    { "aria-label": title },
    h("header.row", h("h2.grow", title), closeButton),
    content,
  );
  node.signal = abortController.signal;
  node.onclose = () => {
    abortController.abort();
    node.remove();
    opener.focus({ preventScroll: true });
  };
  document.body.append(node);
  node.showModal();
  node.querySelector("input:not([hidden]), [data-first]")?.focus();
  return node;
}

/** `submit` receives the dialog's abort signal. If it throws, the dialog stays open and displays the error. */
export function openFormDialog({ title, content, action, submit, danger = false, wide = false }) {
  const cancelButton = createButton("Cancel", () => node.close(), "", { "data-first": true });
  const confirmButton = h(danger ? "button.danger" : "button.primary", action);
  async function submitAndClose() {
    await submit(node.signal);
    node.close();
  }
  const node = openDialog(
    title,
    createForm(submitAndClose, content, [cancelButton, confirmButton]),
    wide ? ".wide" : "",
  );
  return node;
}

export function closeDialogs() {
  for (const node of document.querySelectorAll("dialog")) node.close();
}
