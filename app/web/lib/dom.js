// DOM helpers. Strings are only inserted as text nodes, so user input is never parsed as markup.

const ICON_PATHS = {
  live: "M3 7h12v10H3zM15 11l6-3v8l-6-3",
  search: "M4 11a7 7 0 1 0 14 0a7 7 0 1 0-14 0M16 16l5 5",
  people: "M8 8a4 4 0 1 0 8 0a4 4 0 1 0-8 0M4 21a8 6 0 0 1 16 0",
  alerts: "M4 17h16l-2-3v-4a6 6 0 0 0-12 0v4zM10 21h4",
  cameras: "M4 4h16v7H4zM4 13h16v7H4zM8 7.5h1M8 16.5h1",
  admin: "M12 3l8 3v6c0 4-3 8-8 9c-5-1-8-5-8-9V6z",
  image: "M3 5h18v14H3zM3 16l5-5l5 5l3-3l5 5M16 9h.1",
  add: "M12 5v14M5 12h14",
  upload: "M12 16V4M7 9l5-5l5 5M4 20h16",
  enlarge: "M14 4h6v6M10 20H4v-6M20 4l-6 6M4 20l6-6",
  close: "M6 6l12 12M18 6L6 18",
  warning: "M12 3l10 18H2zM12 10v5M12 18h.1",
};

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("aria-") && value != null) element.setAttribute(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, children);
}

/** Create an element, hyperscript style: `h("a.button", {href}, "Open")`. The attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const element = populateElement(document.createElement(tag), attributes, children);
  if (classes.length) element.classList.add(...classes);
  return element;
}

export const createSvgElement = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const createIcon = (name) =>
  createSvgElement(
    "svg",
    { class: "icon", viewBox: "0 0 24 24", "aria-hidden": true },
    createSvgElement("path", { d: ICON_PATHS[name] }),
  );

/** Replace the children of `element`. Falsy children are skipped, so that `condition && child` works. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

const entriesByContainer = new WeakMap();
const listFocusableElements = (node) =>
  [node, ...node.querySelectorAll("*")].filter((element) => element.matches("a, button, input"));

/**
 * Reconcile the children of `container` with `items`, keyed by id or name. A node is re-rendered only if the result of
 * `getState` changed, which preserves focus, clicks in progress and loaded images.
 */
export function reconcileChildren(container, items, renderItem, getState = (item) => item) {
  const previousEntries = entriesByContainer.get(container) ?? new Map();
  const currentEntries = new Map();
  let focusTarget;
  for (const item of items) {
    const key = item.id ?? item.name;
    const signature = JSON.stringify(getState(item));
    const previous = previousEntries.get(key);
    const node = previous?.signature === signature ? previous.node : renderItem(item);
    if (previous?.node.contains(document.activeElement)) {
      focusTarget =
        listFocusableElements(node)[listFocusableElements(previous.node).indexOf(document.activeElement)] ??
        listFocusableElements(node)[0];
    }
    currentEntries.set(key, { signature, node });
  }
  const nodes = [...currentEntries.values()].map((entry) => entry.node);
  const retainedNodes = new Set(nodes);
  for (const child of [...container.children]) if (!retainedNodes.has(child)) child.remove();
  nodes.forEach((node, index) => {
    if (container.children[index] !== node) container.insertBefore(node, container.children[index] ?? null);
  });
  entriesByContainer.set(container, currentEntries);
  focusTarget?.focus({ preventScroll: true });
}

export const formatPercent = (fraction) => `${(100 * fraction).toFixed(3)}%`;
export const formatCount = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
export const formatSentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
