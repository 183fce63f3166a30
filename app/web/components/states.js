// Headings, sections, tables, paginated lists, and the empty, loading and error states.

import { getJson } from "../lib/api.js";
import { createIcon, formatSentence, h, setChildren } from "../lib/dom.js";
import { createButton } from "./controls.js";

export const renderHeading = (title, subtitle, ...actions) =>
  h("header.heading", h("div.grow", h("h1", title), subtitle && h("p.muted", subtitle)), h("div.row", actions));

export const renderSection = (title, headerContent, ...content) =>
  h("section.stack", { "aria-label": title }, h("header.row", h("h2.grow", title), headerContent), content);

export const renderEmptyState = (iconName, title, hint, ...actions) =>
  h("div.state", createIcon(iconName), h("h3", title), h("p.muted", hint), h("div.row", actions));

export const renderLoadingState = (loadingText = "Loading…") =>
  h("div.state.loading", { role: "status" }, h("span.spinner"), loadingText);

export const renderErrorState = (error, onRetry) =>
  renderEmptyState("warning", "That did not work", formatSentence(error.message), createButton("Try again", onRetry));

const placeholderByContainer = new WeakMap();

/** Fill `container` with the result of `createContent`, unless a later call supersedes this one. */
export async function loadContent(container, createContent, loadingText) {
  const placeholder = renderLoadingState(loadingText);
  placeholderByContainer.set(container, placeholder);
  setChildren(container, placeholder);
  const content = await createContent().catch(
    (error) =>
      error.name !== "AbortError" && renderErrorState(error, () => loadContent(container, createContent, loadingText)),
  );
  if (placeholderByContainer.get(container) === placeholder) setChildren(container, content);
}

/** Render the first page of `path` into `list`. Resolves to [container, next-page button], or to `emptyState`. */
export async function loadPaginatedList(path, query, { list, render, emptyState, signal, container = list }) {
  let cursor;
  const nextPageButton = createButton("Show more", loadNextPage, ".more");
  async function loadNextPage() {
    const page = await getJson(path, { limit: 48, ...query, cursor }, signal);
    list.append(...page.items.map(render));
    cursor = page.next;
    nextPageButton.hidden = !cursor;
  }
  await loadNextPage();
  return list.children.length ? [container, nextPageButton] : emptyState;
}

export const renderTable = (columns, body) =>
  h(
    "table.card",
    h(
      "thead",
      h(
        "tr",
        columns.map((name) => h("th", { scope: "col" }, name)),
      ),
    ),
    body,
  );
export const renderTableRow = (...cells) =>
  h(
    "tr",
    cells.map((cell) => h("td", cell)),
  );
