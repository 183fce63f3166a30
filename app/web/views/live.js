// The live view: a grid of camera tiles, and the most recent sightings.

import { getJson } from "../lib/api.js";
import { createIcon, h, reconcileChildren } from "../lib/dom.js";
import { IDENTITY_EVENT_KINDS, reloadOnEvents } from "../lib/events.js";
import { hasRole } from "../lib/session.js";
import { runPeriodically, sleep } from "../lib/time.js";
import { createButton } from "../components/controls.js";
import { getSightingRenderState, renderSightingCard } from "../components/people.js";
import { renderEmptyState, renderHeading, renderSection } from "../components/states.js";
import { openAddCameraDialog } from "./cameras.js";
import { CameraTile } from "./tile.js";

const POLLER_COUNT = 3; // Of the browser's 6 connections. The others serve events, images and user actions.
const DENSE_LAYOUT_THRESHOLD = 6;
const RECENT_SIGHTING_COUNT = 12;

/** Repeatedly refresh the visible tile whose refresh is most overdue. */
async function pollFrames(visibleTiles, signal) {
  while (!signal.aborted) {
    const dueTiles = document.hidden
      ? []
      : [...visibleTiles].filter((tile) => tile.nextRefreshTime <= performance.now());
    if (dueTiles.length)
      await dueTiles.reduce((a, b) => (a.nextRefreshTime <= b.nextRefreshTime ? a : b)).refreshFrame(signal);
    else await sleep(50);
  }
}

function createTileGrid(signal) {
  const node = h("div.wall");
  const tilesByNode = new WeakMap();
  const visibleTiles = new Set();
  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      const tile = tilesByNode.get(target);
      if (isIntersecting) visibleTiles.add(tile);
      else if (visibleTiles.delete(tile)) tile.clearFrame();
    }
  });
  signal.addEventListener("abort", () => observer.disconnect());
  for (let index = 0; index < POLLER_COUNT; index++) pollFrames(visibleTiles, signal);

  function createTileNode(camera) {
    const tile = new CameraTile(camera);
    tilesByNode.set(tile.node, tile);
    observer.observe(tile.node);
    return tile.node;
  }
  function setCameras(cameras) {
    reconcileChildren(node, cameras, createTileNode, (camera) => camera.name);
    cameras.forEach((camera, index) => tilesByNode.get(node.children[index]).setCamera(camera));
    node.classList.toggle("dense", cameras.length > DENSE_LAYOUT_THRESHOLD);
  }
  return { node, setCameras };
}

async function renderRecentSightings(signal) {
  const list = h("div.thumbs");
  const node = renderSection("Just seen", h("a", { href: "#/search" }, "Look further back"), list);
  async function reloadData() {
    const { items } = await getJson("sightings", { limit: RECENT_SIGHTING_COUNT }, signal);
    reconcileChildren(list, items, renderSightingCard, getSightingRenderState);
    node.hidden = !items.length;
  }
  await reloadData();
  // Defer updates while the pointer is over the list, so that a click cannot hit a different person.
  let isUpdateDeferred = false;
  reloadOnEvents(IDENTITY_EVENT_KINDS, signal, async () => {
    isUpdateDeferred = list.matches(":hover");
    if (!isUpdateDeferred) await reloadData();
  });
  list.onpointerleave = () => isUpdateDeferred && reloadData().catch(() => {});
  return node;
}

export async function renderLiveView({ signal }) {
  let cameras = [];
  const tileGrid = createTileGrid(signal);
  const renderAddButton = (classes) =>
    hasRole("admin") && createButton([createIcon("add"), "Add camera"], () => openAddCameraDialog(reloadData), classes);
  const searchInput = h("input", {
    type: "search",
    placeholder: "Find a camera",
    "aria-label": "Find a camera",
    oninput: renderCameras,
  });
  const headerAddButton = h("span", renderAddButton(""));
  const emptyState = renderEmptyState(
    "live",
    "No cameras yet",
    hasRole("admin") ? "Add a camera by its RTSP address, or start with a recording." : "Ask an admin to add one.",
    renderAddButton(".primary"),
    hasRole("operator") && h("a.button", { href: "#/cameras?upload" }, "Upload a recording"),
  );
  const noMatchState = renderEmptyState("search", "No camera has that name", "Try a shorter part of it.");

  function renderCameras() {
    const matchingCameras = cameras.filter((camera) =>
      camera.name.toLowerCase().includes(searchInput.value.trim().toLowerCase()),
    );
    tileGrid.setCameras(matchingCameras);
    tileGrid.node.hidden = !matchingCameras.length;
    headerAddButton.hidden = !cameras.length;
    emptyState.hidden = cameras.length > 0;
    noMatchState.hidden = !cameras.length || matchingCameras.length > 0;
    searchInput.hidden = cameras.length <= DENSE_LAYOUT_THRESHOLD && !searchInput.value;
  }
  async function reloadData() {
    cameras = (await getJson("cameras", {}, signal)).items;
    renderCameras();
  }
  const [recentSightings] = await Promise.all([renderRecentSightings(signal), reloadData()]);
  runPeriodically(3000, signal, reloadData);
  return [
    renderHeading(
      "Live",
      "Click anyone to see where they have been, or drop a photo anywhere.",
      searchInput,
      headerAddButton,
    ),
    emptyState,
    noMatchState,
    tileGrid.node,
    recentSightings,
  ];
}
