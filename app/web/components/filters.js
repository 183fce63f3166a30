// Camera and time filters.

import { getJson } from "../lib/api.js";
import { h, setChildren } from "../lib/dom.js";
import { formatInputValue, parseInputValue } from "../lib/time.js";
import { createButton, createField } from "./controls.js";

const TIME_MARGIN_MILLISECONDS = 30 * 60_000;

let datalistCount = 0;

/** Returns an input and its datalist. Any name is valid, since uploads and removed cameras also have sightings. */
export function createCameraInput(attributes) {
  const datalist = h("datalist", { id: `cameras-${datalistCount++}` });
  const input = h("input", { list: datalist.id, autocomplete: "off", maxlength: 200, ...attributes });
  async function loadSuggestions() {
    const pages = await Promise.all([getJson("cameras"), getJson("jobs")]);
    const names = new Set(pages.flatMap((page) => page.items.map((item) => item.camera ?? item.name)));
    setChildren(
      datalist,
      [...names].sort().map((value) => h("option", { value })),
    );
  }
  loadSuggestions().catch(() => {}); // Suggestions are optional.
  return [input, datalist];
}

export const parseFilter = (params) =>
  Object.fromEntries(["camera", "since", "until"].map((name) => [name, params.get(name) ?? undefined]));
export const isFilterActive = (filter) => Object.values(filter).some(Boolean);

/** Store `values` in the URL hash, for reloads and the back button, without re-rendering the view. */
export function updateHashParams(values) {
  const [path, query] = location.hash.split("?");
  const params = new URLSearchParams(query);
  for (const [name, value] of Object.entries(values)) {
    if (value) params.set(name, value);
    else params.delete(name);
  }
  history.replaceState(null, "", `${path}${params.size ? "?" : ""}${params}`);
}

const createDateTimeInput = (time) =>
  h("input", {
    type: "datetime-local",
    value: formatInputValue(time),
    min: "1970-01-01T00:00",
    max: "9999-01-01T00:00",
  });

/** Mutates `filter`, then calls `onChange`. The returned node's `setTimeRange(from, to)` sets both time inputs. */
export function createFilterBar(filter, onChange) {
  const [cameraInput, datalist] = createCameraInput({
    type: "search",
    placeholder: "Any camera",
    value: filter.camera,
  });
  const sinceInput = createDateTimeInput(filter.since);
  const untilInput = createDateTimeInput(filter.until);
  const clearButton = createButton("Clear", clearFilters, ".quiet", { hidden: !isFilterActive(filter) });
  const centerTimeInput = h("input", { type: "time", onchange: applyCenterTime });
  const toggleButton = createButton(
    "Filters",
    () => (toggleButton.ariaExpanded = toggleButton.ariaExpanded === "false"),
    ".unfold",
    {
      "aria-expanded": isFilterActive(filter),
    },
  );
  const reversedRangeNotice = h("p.notice", { hidden: true }, "“To” is before “From”. Change one of them.");

  function setInputs(cameraName, sinceValue, untilValue) {
    cameraInput.value = cameraName;
    sinceInput.value = sinceValue;
    untilInput.value = untilValue;
    applyFilters();
  }
  function clearFilters() {
    centerTimeInput.value = "";
    setInputs("", "", "");
  }
  function applyCenterTime() {
    if (!centerTimeInput.value) return;
    const time = new Date(`${formatInputValue(Date.now()).slice(0, 10)}T${centerTimeInput.value}`);
    if (time - TIME_MARGIN_MILLISECONDS > Date.now()) time.setDate(time.getDate() - 1);
    setInputs(
      cameraInput.value,
      formatInputValue(time - TIME_MARGIN_MILLISECONDS),
      formatInputValue(+time + TIME_MARGIN_MILLISECONDS),
    );
  }
  function applyFilters() {
    if (!sinceInput.validity.valid || !untilInput.validity.valid) return;
    reversedRangeNotice.hidden = !(sinceInput.value && untilInput.value && untilInput.value < sinceInput.value);
    // The end is inclusive: "To 15:05" includes that whole minute.
    const newFilter = {
      camera: cameraInput.value.trim() || undefined,
      since: parseInputValue(sinceInput.value),
      until: parseInputValue(untilInput.value && `${untilInput.value}:59.999`),
    };
    if (Object.keys(newFilter).every((name) => newFilter[name] === filter[name])) return;
    updateHashParams(Object.assign(filter, newFilter));
    clearButton.hidden = !isFilterActive(filter);
    onChange();
  }
  cameraInput.oninput = () => cameraInput.value || applyFilters();
  const node = h(
    "div.filters",
    { role: "group", "aria-label": "Filters", onchange: applyFilters },
    toggleButton,
    createField("Camera", [cameraInput, datalist]),
    createField("At about", centerTimeInput),
    createField("From", sinceInput),
    createField("To", untilInput),
    clearButton,
    reversedRangeNotice,
  );
  node.setTimeRange = (from, to) => setInputs(cameraInput.value, formatInputValue(from), formatInputValue(to));
  return node;
}
