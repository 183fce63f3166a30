// The search view: search by an image or a sighting, or browse the sightings to select a query.

import { getJson, postForm } from "../lib/api.js";
import { createIcon, formatCount, h, setChildren } from "../lib/dom.js";
import { subscribeToEvents } from "../lib/events.js";
import { navigateTo } from "../lib/navigation.js";
import { hasRole } from "../lib/session.js";
import { compareStartTimes, formatDateTime } from "../lib/time.js";
import { createBadge, createButton, createFileChooser } from "../components/controls.js";
import { closeDialogs } from "../components/dialogs.js";
import { createFilterBar, isFilterActive, parseFilter } from "../components/filters.js";
import {
  getDisplayName,
  getPersonUrl,
  MATCH_DISCLAIMER,
  renderCrop,
  renderSightingCard,
  renderSightingCrop,
  renderThumbnail,
} from "../components/people.js";
import {
  loadContent,
  loadPaginatedList,
  renderEmptyState,
  renderHeading,
  renderSection,
} from "../components/states.js";
import { openRegisterDialog } from "./register.js";

const MATCH_COUNT = 7;
const CONFIDENT_THUMBNAIL_COUNT = 6;
const UNCERTAIN_THUMBNAIL_COUNT = 3;

// {file, box, selectedIndex, matchedIds}. It is held in memory only, so that the back button can restore the results.
let imageQuery;

// The signal of the view that shows search results, if one is open.
let resultsSignal;
export const hasResults = () => resultsSignal?.aborted === false;

/**
 * Call `clearResults` when someone in the results is erased or unregistered, or events were missed.
 * The page never repeats a search by itself, because the audit log would attribute it to the user.
 * Returns a function that takes the identities and the sightings that are on screen.
 */
function watchForErasure(signal, clearResults) {
  const identityIds = new Set();
  const sightingIds = new Set();
  let removedIds = []; // A response can arrive after the event that invalidates it.
  subscribeToEvents(
    "identity_merged",
    (event) => identityIds.has(event.identity_id) && identityIds.add(event.into_identity_id),
    signal,
  );
  subscribeToEvents(
    "sighting_moved",
    (event) => sightingIds.has(event.sighting_id) && identityIds.add(event.identity_id),
    signal,
  );
  subscribeToEvents(
    ["identity_erased", "identity_unregistered"],
    (event) => (identityIds.has(event.identity_id) ? clearResults() : removedIds.push(event.identity_id)),
    signal,
  );
  subscribeToEvents("missed", clearResults, signal);
  return (matches) => {
    for (const { identity, sightings } of matches) {
      identityIds.add(identity.id);
      for (const sighting of sightings) sightingIds.add(sighting.id);
    }
    if (removedIds.some((id) => identityIds.has(id))) clearResults();
    removedIds = [];
  };
}

export function searchByImage(file, box) {
  imageQuery = { file, box, matchedIds: new Set() };
  navigateTo("#/search?photo");
}

/** Handle images that are dropped or pasted anywhere, and discard the query image if a matched identity is erased. */
export function installImageDropHandlers() {
  function handleFiles(event, files) {
    if (!files.length || event.target.matches?.("input[type=file]")) return;
    event.preventDefault();
    const dialog = document.querySelector("dialog");
    if (dialog) dialog.dispatchEvent(new CustomEvent("files", { detail: [...files] }));
    else searchByImage(files[0]);
  }
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => handleFiles(event, event.dataTransfer.files));
  addEventListener("paste", (event) => handleFiles(event, event.clipboardData.files));
  subscribeToEvents(
    "identity_merged",
    (event) => imageQuery?.matchedIds.has(event.identity_id) && imageQuery.matchedIds.add(event.into_identity_id),
  );
  subscribeToEvents("identity_erased", (event) => {
    if (imageQuery?.matchedIds.has(event.identity_id)) imageQuery = undefined;
  });
  subscribeToEvents("missed", () => (imageQuery = undefined));
}

const createImageChooser = (text, classes) =>
  createFileChooser([createIcon("image"), text], ([file]) => file && searchByImage(file), classes);

/** Renders the enrollment image of a registered identity that has no sightings. */
function renderEnrollmentImage(identity) {
  const node = h("div.steps");
  const renderImage = ({ picture_url }) =>
    setChildren(node, h("figure.thumb", renderCrop(picture_url), h("figcaption.muted", "Registered photo")));
  getJson(`identities/${identity.id}`).then(renderImage, () => {});
  return node;
}

function renderMatchCard({ identity, score, confident, sightings }, querySighting) {
  const sortedSightings = sightings.toSorted(compareStartTimes);
  const lastSighting = sortedSightings.toSorted((a, b) => Date.parse(a.end) - Date.parse(b.end)).at(-1);
  const cameras = new Set(sortedSightings.map((sighting) => sighting.camera));
  let locationText = "Not seen on any camera yet";
  if (lastSighting) {
    const { open: isOpen, camera, end } = lastSighting;
    const lastLocation = isOpen ? `In view now on ${camera}` : `Last on ${camera} · ${formatDateTime(end)}`;
    locationText = `${lastLocation} · ${formatCount(cameras.size, "camera")}`;
  }
  const href = getPersonUrl(identity.id, querySighting?.identity.id === identity.id && querySighting.id);
  return h(
    `article.card.match.${confident ? "confident" : "uncertain"}`,
    h(
      "header.row",
      h(
        "div.grow.lines",
        h(
          "div.row",
          confident ? createBadge("Likely match", ".good") : createBadge("Uncertain"),
          h("span.hint", `Likeness ${score.toFixed(2)}`),
        ),
        h("h3", confident ? getDisplayName(identity) : `Some likeness to ${getDisplayName(identity)}`),
      ),
      h(confident ? "a.button.primary" : "a.button", { href }, confident ? "See path" : "Check"),
    ),
    h("p.muted", locationText),
    lastSighting
      ? h(
          "div.steps",
          sortedSightings
            .slice(confident ? -CONFIDENT_THUMBNAIL_COUNT : -UNCERTAIN_THUMBNAIL_COUNT)
            .map(renderThumbnail),
        )
      : renderEnrollmentImage(identity),
  );
}

function renderResults(matches, filter, querySighting) {
  if (!matches.length) {
    return isFilterActive(filter)
      ? renderEmptyState("search", "Nobody was seen there at that time", "Widen the times, or clear the filters.")
      : renderEmptyState(
          "search",
          "There is nobody to compare with yet",
          "Add a camera or upload a recording, then search again.",
        );
  }
  const renderCards = (confident) =>
    matches.filter((match) => match.confident === confident).map((match) => renderMatchCard(match, querySighting));
  const confidentCards = renderCards(true);
  const uncertainCards = renderCards(false);
  return [
    confidentCards.length
      ? confidentCards
      : h(
          "p.notice",
          h("strong", "No likely match. "),
          querySighting
            ? "Try another sighting of them, or wider filters."
            : "Try a sharper photo of the whole body, in the clothes of that day.",
        ),
    uncertainCards.length &&
      renderSection(
        "Not alike enough to count",
        null,
        h("p.muted", "These are only the nearest. They may well be other people."),
        h("div.matches", uncertainCards),
      ),
  ];
}

function createImageSearch(query, filter, signal, sidebar, trackMatches) {
  let mode;
  const node = h("div.stack");
  const runSearch = () => loadContent(node, fetchResults, "Searching…");

  function renderNoDetections() {
    const wholeImageButton = createButton("Search with the whole photo", () => {
      mode = "crop";
      return runSearch();
    });
    return renderEmptyState(
      "image",
      "Nobody was found in this photo",
      "Use one that shows a person from head to foot.",
      wholeImageButton,
    );
  }
  function renderPersonPicker(people) {
    function selectPerson(index) {
      query.selectedIndex = index;
      setChildren(node, renderDetections(people));
      sidebar.querySelector("[aria-pressed=true]").focus();
    }
    return h(
      "div.picks",
      people.map((person, index) =>
        createButton(renderCrop(person.crop), () => selectPerson(index), ".pick", {
          "aria-label": `Person ${index + 1} from the left`,
          "aria-pressed": index === query.selectedIndex,
        }),
      ),
    );
  }
  function renderDetections(people) {
    const person = people.length === 1 ? people[0] : people[query.selectedIndex];
    if (!person) {
      setChildren(sidebar);
      return people.length
        ? h(
            "div.card.stack.padded",
            h("h2", `This photo shows ${people.length} people. Which one?`),
            renderPersonPicker(people),
          )
        : renderNoDetections();
    }
    const registerButton =
      hasRole("operator") && createButton("Register…", () => openRegisterDialog({ file: query.file, person }));
    setChildren(
      sidebar,
      renderCrop(person.crop, "The person in your photo"),
      h(
        "div.stack",
        h("div", h("h2", "Looking for"), h("p.muted", "From your photo")),
        people.length > 1 && renderPersonPicker(people),
        registerButton,
      ),
    );
    return renderResults(person.matches, filter);
  }
  async function fetchResults() {
    const { people } = await postForm(
      "search",
      { image: query.file, box: query.box?.join(), mode, crops: true, k: MATCH_COUNT, ...filter },
      signal,
    );
    for (const match of people.flatMap((person) => person.matches)) query.matchedIds.add(match.identity.id);
    trackMatches(people.flatMap((person) => person.matches));
    return renderDetections(people);
  }
  return { node, runSearch };
}

function createSightingSearch(id, filter, signal, sidebar, trackMatches) {
  const node = h("div.stack");
  async function fetchResults() {
    const sighting = await getJson(`sightings/${Number(id)}`, {}, signal).catch((error) => {
      if (![404, 422].includes(error.status)) throw error;
    });
    if (!sighting)
      return renderEmptyState(
        "search",
        "That sighting is gone",
        "It has been erased or has expired.",
        h("a.button", { href: "#/search" }, "Start a new search"),
      );
    trackMatches([{ identity: sighting.identity, sightings: [sighting] }]);
    const personAnchor = h(
      "a",
      { href: getPersonUrl(sighting.identity.id, sighting.id) },
      `Filed under ${getDisplayName(sighting.identity)}`,
    );
    setChildren(
      sidebar,
      renderSightingCrop(sighting, "The person you chose"),
      h(
        "div.lines",
        h("h2", "Looking for"),
        h("span", sighting.camera),
        h("span.muted", formatDateTime(sighting.start)),
        personAnchor,
      ),
    );
    const { people } = await postForm("search", { sighting_id: sighting.id, k: MATCH_COUNT, ...filter }, signal);
    trackMatches(people[0].matches);
    return renderResults(people[0].matches, filter, sighting);
  }
  return { node, runSearch: () => loadContent(node, fetchResults, "Searching…") };
}

function renderSightingBrowser(filter, signal) {
  const node = h("div.stack");
  const renderNoSightings = () =>
    isFilterActive(filter)
      ? renderEmptyState("search", "Nobody was seen there at that time", "Widen the times, or clear the filters.")
      : renderEmptyState(
          "people",
          "Nobody has been seen yet",
          "People appear here once a camera or a recording shows them.",
          h("a.button", { href: "#/cameras" }, "Go to cameras"),
        );
  const loadSightings = () =>
    loadContent(node, () =>
      loadPaginatedList("sightings", filter, {
        list: h("div.thumbs"),
        render: renderSightingCard,
        emptyState: renderNoSightings(),
        signal,
      }),
    );
  loadSightings();
  return [
    renderHeading("Search", MATCH_DISCLAIMER),
    h(
      "div.drop",
      createIcon("image"),
      h(
        "div.grow",
        h("h2", "Drop or paste a photo"),
        h("p.muted", "A whole body works best. The photo is not stored."),
      ),
      createImageChooser("Choose a photo", ".primary"),
    ),
    renderSection("No photo? Pick them out by place and time", null, createFilterBar(filter, loadSightings), node),
  ];
}

export async function renderSearchView({ params, signal }) {
  const filter = parseFilter(params);
  if (!params.has("sighting") && !(params.has("photo") && imageQuery)) return renderSightingBrowser(filter, signal);
  resultsSignal = signal;
  const sidebar = h("aside.sought");
  const body = h("div");
  function clearResults() {
    closeDialogs();
    const canRepeat = params.has("sighting") || imageQuery;
    const repeatButton =
      canRepeat && createButton("Search again", () => dispatchEvent(new HashChangeEvent("hashchange")));
    const reason = "Someone in them may have been erased or unregistered.";
    setChildren(
      body,
      renderEmptyState(
        "search",
        "These results were cleared",
        reason,
        repeatButton || createImageChooser("Choose a photo"),
      ),
    );
  }
  const trackMatches = watchForErasure(signal, clearResults);
  const { node, runSearch } = params.has("sighting")
    ? createSightingSearch(params.get("sighting"), filter, signal, sidebar, trackMatches)
    : createImageSearch(imageQuery, filter, signal, sidebar, trackMatches);
  setChildren(body, h("div.search", sidebar, h("div.stack.grow", createFilterBar(filter, runSearch), node)));
  runSearch();
  return [
    renderHeading(
      "Search",
      MATCH_DISCLAIMER,
      createImageChooser("Another photo"),
      h("a.button", { href: "#/search" }, "Start over"),
    ),
    body,
  ];
}
