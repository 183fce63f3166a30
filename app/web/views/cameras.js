// The cameras view: adding, pausing and removing cameras.

import { deleteResource, getCameraPath, getJson, patchJson, postJson } from "../lib/api.js";
import { createIcon, formatCount, formatSentence, h, reconcileChildren, setChildren } from "../lib/dom.js";
import { hasRole } from "../lib/session.js";
import { runPeriodically } from "../lib/time.js";
import { createButton, createField, createMenu, createNameInput, showToast } from "../components/controls.js";
import { openFormDialog } from "../components/dialogs.js";
import { renderEmptyState, renderHeading, renderSection } from "../components/states.js";
import { openRegionEditor } from "./areas.js";
import { openUploadDialog, renderJobList } from "./recordings.js";
import { renderStateBadge } from "./tile.js";

function createUrlField() {
  const input = h("input", {
    required: true,
    placeholder: "rtsp://user:password@192.0.2.10/stream",
    autocomplete: "off",
    spellcheck: "false",
    inputmode: "url",
  });
  return [
    input,
    createField(
      "Address",
      input,
      "The camera's manual gives its RTSP address. It is tried first, which can take 10 seconds.",
    ),
  ];
}

export function openAddCameraDialog(onDone) {
  const nameInput = createNameInput();
  const [urlInput, urlField] = createUrlField();
  openFormDialog({
    title: "Add a camera",
    content: [createField("Name", nameInput, "Where it looks, such as “Front door”."), urlField],
    action: "Connect",
    async submit() {
      if (nameInput.value.includes("/")) throw new Error("A camera's name cannot hold a slash.");
      const camera = await postJson("cameras", { name: nameInput.value, url: urlInput.value.trim() });
      showToast(`${camera.name} answered with a picture, and is added.`);
      await onDone();
    },
  });
}

function openChangeUrlDialog(camera, onDone) {
  const [urlInput, urlField] = createUrlField();
  const saveUrl = () => patchJson(getCameraPath(camera.name), { url: urlInput.value.trim() }).then(onDone);
  openFormDialog({ title: `New address for ${camera.name}`, content: urlField, action: "Connect", submit: saveUrl });
}

function openRemoveCameraDialog(camera, onDone) {
  const deleteCamera = () => deleteResource(getCameraPath(camera.name)).then(onDone);
  openFormDialog({
    title: `Remove ${camera.name}?`,
    content: h("p", "It is no longer tracked. Its sightings stay."),
    action: "Remove camera",
    danger: true,
    submit: deleteCamera,
  });
}

function renderCameraRow(camera, reloadData) {
  const isPaused = camera.state === "paused";
  return h(
    "li.line",
    { "aria-label": camera.name },
    h(
      "div.grow.lines",
      h("div.row", h("strong.cut", camera.name), renderStateBadge(camera)),
      h("span.muted.cut", camera.url),
      h("span.hint.health"),
    ),
    hasRole("admin") &&
      h(
        "div.row",
        createButton("Areas to ignore", () => openRegionEditor(camera.name, reloadData)),
        createMenu("More", [
          createButton(isPaused ? "Resume" : "Pause", () =>
            patchJson(getCameraPath(camera.name), { paused: !isPaused }).then(reloadData),
          ),
          createButton("Change address…", () => openChangeUrlDialog(camera, reloadData)),
          createButton("Remove…", () => openRemoveCameraDialog(camera, reloadData), ".harmful"),
        ]),
      ),
  );
}

function formatHealth({ reason, fps, delay, ignore }) {
  const parts = [
    reason && formatSentence(reason),
    fps && `${fps.toFixed(1)} frames a second`,
    delay && `${delay.toFixed(1)} s behind`,
    ignore.length && `${formatCount(ignore.length, "area")} ignored`,
  ];
  return parts.filter(Boolean).join(" · ");
}

export async function renderCamerasView({ params, signal }) {
  const list = h("ul.card");
  const emptyState = renderEmptyState(
    "live",
    "No cameras yet",
    hasRole("admin") ? "Choose Add camera, and give its RTSP address." : "Ask an admin to add one.",
  );
  async function reloadData() {
    const { items } = await getJson("cameras", {}, signal);
    reconcileChildren(
      list,
      items,
      (camera) => renderCameraRow(camera, reloadData),
      ({ state, url, ignore }) => [state, url, ignore],
    );
    items.forEach((camera, index) => setChildren(list.children[index].querySelector(".health"), formatHealth(camera)));
    list.hidden = !items.length;
    emptyState.hidden = items.length > 0;
  }
  const [jobList] = await Promise.all([renderJobList(signal), reloadData()]);
  runPeriodically(3000, signal, reloadData);
  if (params.has("upload") && hasRole("operator")) {
    history.replaceState(null, "", "#/cameras");
    openUploadDialog();
  }
  return [
    renderHeading("Cameras", "Where sightings come from: live streams, and recordings that you upload."),
    renderSection(
      "Streams",
      hasRole("admin") &&
        createButton([createIcon("add"), "Add camera"], () => openAddCameraDialog(reloadData), ".primary"),
      list,
      emptyState,
    ),
    renderSection(
      "Recordings",
      hasRole("operator") && createButton([createIcon("upload"), "Upload a recording"], openUploadDialog),
      jobList,
    ),
  ];
}
