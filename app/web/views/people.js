// The people view, which lists all identities.

import { createIcon, h } from "../lib/dom.js";
import { hasRole } from "../lib/session.js";
import { createButton, createField } from "../components/controls.js";
import { createFilterBar, isFilterActive, parseFilter, updateHashParams } from "../components/filters.js";
import { renderPersonCard } from "../components/people.js";
import { loadContent, loadPaginatedList, renderEmptyState, renderHeading } from "../components/states.js";
import { openRegisterDialog } from "./register.js";

const NAMED_FILTER_OPTIONS = { "": "Everyone", true: "Named", false: "Unnamed" };

export async function renderPeopleView({ params, signal }) {
  const filter = parseFilter(params);
  const resultContainer = h("div.stack");
  const nameInput = h("input", { type: "search", placeholder: "Any name", oninput: loadIdentities });
  const namedSelect = h(
    "select",
    Object.entries(NAMED_FILTER_OPTIONS).map(([value, text]) =>
      h("option", { value, selected: value === params.get("named") }, text),
    ),
  );
  namedSelect.onchange = () => {
    updateHashParams({ named: namedSelect.value });
    loadIdentities();
  };

  function loadIdentities() {
    const query = { ...filter, containing: nameInput.value.trim(), named: namedSelect.value };
    const emptyState = isFilterActive(query)
      ? renderEmptyState("search", "Nobody fits that", "Shorten the name, or clear the filters.")
      : renderEmptyState(
          "people",
          "Nobody yet",
          "People appear here when a camera sees them, or when they are registered.",
        );
    loadContent(resultContainer, () =>
      loadPaginatedList("identities", query, { list: h("div.people"), render: renderPersonCard, emptyState, signal }),
    );
  }
  const filterBar = createFilterBar(filter, loadIdentities);
  filterBar.firstChild.after(createField("Name", nameInput), createField("Show", namedSelect));
  loadIdentities();
  return [
    renderHeading(
      "People",
      "Everyone seen or registered, newest first.",
      hasRole("operator") &&
        createButton([createIcon("add"), "Register a person"], () => openRegisterDialog(), ".primary"),
    ),
    filterBar,
    resultContainer,
  ];
}
