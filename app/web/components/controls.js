// Buttons, fields and forms that display their busy state and errors.

import { createIcon, formatSentence, h, setChildren } from "../lib/dom.js";

const TOAST_DURATION_MILLISECONDS = 6000;
const MAX_TOASTS = 3;

/** A `persistent` toast remains until it is dismissed. */
export function showToast(content, { kind = "note", persistent = false } = {}) {
  const container = document.getElementById("toasts");
  const closeButton = h(
    "button.quiet.square",
    { "aria-label": "Dismiss", onclick: () => node.remove() },
    createIcon("close"),
  );
  const node = h(`div.toast.${kind}`, { role: persistent ? "alert" : null }, h("div.grow", content), closeButton);
  const sameKindToasts = container.querySelectorAll(`.${kind}`);
  if (sameKindToasts.length >= (persistent ? MAX_TOASTS : 1)) sameKindToasts[0].remove();
  container.append(node);
  if (!persistent) setTimeout(() => node.remove(), TOAST_DURATION_MILLISECONDS);
  return node;
}

/** Uses aria-busy instead of `disabled`, which would remove the keyboard focus. */
async function runWithBusyState(control, task, onFailure) {
  if (control.ariaBusy === "true") return;
  control.ariaBusy = "true";
  try {
    await task();
  } catch (error) {
    if (error.name !== "AbortError") onFailure(formatSentence(error.message));
  } finally {
    control.ariaBusy = null;
  }
}

/** `classes` is a selector suffix, such as ".primary". */
export function createButton(label, action, classes = "", attributes = {}) {
  const onclick = () =>
    runWithBusyState(node, action, (message) => showToast(message, { kind: "failure", persistent: true }));
  const node = h(`button${classes}`, { type: "button", onclick, ...attributes }, label);
  return node;
}

export const createField = (label, input, hint) =>
  h("div.field", h("label", h("span", label), input), hint && h("p.hint", hint));
export const createCheckboxLabel = (label, input) => h("label.tick", input, label);
export const createBadge = (text, classes = "") => h(`span.badge${classes}`, text);
export const createNameInput = (value) => h("input", { value, required: true, maxlength: 200, autocomplete: "off" });

/** The last of `buttons` is the submit button. */
export function createForm(onSubmit, fields, buttons) {
  const errorNotice = h("p.notice.bad", { role: "alert" });
  function onsubmit(event) {
    event.preventDefault();
    setChildren(errorNotice);
    runWithBusyState(buttons.at(-1), onSubmit, (message) =>
      setChildren(errorNotice, message).scrollIntoView({ block: "nearest" }),
    );
  }
  return h("form.stack", { onsubmit }, fields, errorNotice, h("div.row.end", buttons));
}

/** Returns a button that opens the file chooser, and its hidden input. */
export function createFileChooser(label, onFiles, classes = "", multiple = false) {
  const input = h("input", { type: "file", accept: "image/*,.heic,.heif", hidden: true, multiple });
  input.onchange = () => {
    onFiles([...input.files]);
    input.value = "";
  };
  return [createButton(label, () => input.click(), classes), input];
}

export function createMenu(label, items) {
  const list = h("div.menu-items", { onclick: closeMenu }, items);
  const node = h("details.menu", h("summary.button", label), list);
  function closeMenu() {
    node.open = false;
    if (!document.querySelector("dialog")) node.firstChild.focus();
  }
  node.addEventListener("keydown", (event) => event.key === "Escape" && closeMenu());
  node.addEventListener(
    "focusout",
    (event) => event.relatedTarget && (node.open &&= node.contains(event.relatedTarget)),
  );
  return node;
}

addEventListener("pointerdown", (event) => {
  for (const openMenu of document.querySelectorAll(".menu[open]")) openMenu.open = openMenu.contains(event.target);
});
