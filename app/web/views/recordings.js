// Video uploads, and the list of their analysis jobs.

import { appendQuery, deleteResource, getJson, patchJson, postJson, uploadForm } from "../lib/api.js";
import { formatSentence, h, reconcileChildren, setChildren } from "../lib/dom.js";
import { hasRole } from "../lib/session.js";
import { formatDateTime, formatInputValue, parseInputValue, runPeriodically } from "../lib/time.js";
import { createBadge, createButton, createField, createMenu, showToast } from "../components/controls.js";
import { openFormDialog } from "../components/dialogs.js";
import { createCameraInput } from "../components/filters.js";
import { renderEmptyState } from "../components/states.js";

const MAX_JOB_COUNT = 30;
const STATE_BADGES = {
  queued: ["Waiting"],
  running: ["Analysing", ".warn"],
  done: ["Done", ".good"],
  failed: ["Failed", ".bad"],
  cancelled: ["Cancelled"],
};

/** Parse a name such as door_2026-05-17_15-00-00.mp4 into a datetime-local value, or "" if it has no time. */
function parseStartTime(name) {
  const parts = name.match(/(20\d\d)-?(\d\d)-?(\d\d)[T_ -]?(\d\d)[-.:]?(\d\d)[-.:]?(\d\d)/);
  return parts ? `${parts.slice(1, 4).join("-")}T${parts.slice(4).join(":")}` : "";
}

const createStartInput = (value) =>
  h("input", { type: "datetime-local", required: true, step: 1, max: "9999-01-01T00:00", value });

function createStartField(input) {
  const timeZone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  return createField("Start time", input, `Of its first frame, in your time zone (${timeZone}).`);
}

export function openUploadDialog() {
  const fileInput = h("input", { type: "file", required: true, accept: "video/*,.mkv,.ts,.avi,.h264,.h265,.dav" });
  const [cameraInput, datalist] = createCameraInput({ required: true });
  const startInput = createStartInput();
  const progressBar = h("progress", { "aria-label": "Upload" });
  const status = h("span.hint");
  const progress = h("div.lines", { hidden: true }, progressBar, status);
  // A time parsed from a file name must not carry over to another file. A typed time is preserved.
  let isStartTyped = false;
  startInput.oninput = () => (isStartTyped = Boolean(startInput.value));
  fileInput.onchange = () => {
    if (!isStartTyped) startInput.value = parseStartTime(fileInput.files[0]?.name ?? "");
  };

  function onProgress(fraction) {
    progressBar.value = fraction;
    setChildren(
      status,
      fraction < 1 ? `${Math.floor(100 * fraction)}% uploaded. Keep this open.` : "Uploaded. Checking the file…",
    );
  }
  async function submitUpload(signal) {
    const preventUnload = (event) => event.preventDefault();
    addEventListener("beforeunload", preventUnload);
    progress.hidden = false;
    onProgress(0);
    try {
      const job = await uploadForm(
        "videos",
        { camera: cameraInput.value, start: parseInputValue(startInput.value), video: fileInput.files[0] },
        onProgress,
        signal,
      );
      showToast(
        job.state === "done"
          ? "This recording was analysed before. Its sightings now follow the start time that you gave."
          : "Uploaded. It is analysed in the background.",
      );
    } finally {
      removeEventListener("beforeunload", preventUnload);
      progress.hidden = true;
    }
  }
  openFormDialog({
    title: "Upload a recording",
    content: [
      createField("Video file", fileInput),
      createField("Camera", [cameraInput, datalist], "The camera that recorded it, or a new name."),
      createStartField(startInput),
      progress,
    ],
    action: "Upload",
    submit: submitUpload,
  });
}

function openRetimeDialog(job, reloadData) {
  const seconds = String(new Date(job.start).getSeconds()).padStart(2, "0");
  const startInput = createStartInput(`${formatInputValue(job.start).slice(0, 16)}:${seconds}`);
  openFormDialog({
    title: `Change the start of this recording of ${job.camera}`,
    content: [h("p", "Its sightings move to the new time."), createStartField(startInput)],
    action: "Change start",
    submit: () => patchJson(`jobs/${job.id}`, { start: parseInputValue(startInput.value) }).then(reloadData),
  });
}

function openRemoveDialog(job, reloadData) {
  openFormDialog({
    title: `Remove this recording of ${job.camera}?`,
    content: h(
      "p",
      `It starts ${formatDateTime(job.start)}. Its file and all its sightings are deleted. This cannot be undone.`,
    ),
    action: "Remove recording",
    danger: true,
    submit: () => deleteResource(`jobs/${job.id}`).then(reloadData),
  });
}

function createJobActions(job, reloadData) {
  const createAction = (label, action) =>
    createButton(label, () => postJson(`jobs/${job.id}/${action}`).then(reloadData));
  return [
    ["queued", "running"].includes(job.state) && createAction("Cancel", "cancel"),
    job.retryable && createAction(job.state === "failed" ? "Retry" : "Resume", "retry"),
    createMenu("More", [
      createButton("Change start time…", () => openRetimeDialog(job, reloadData)),
      hasRole("admin") && createButton("Remove…", () => openRemoveDialog(job, reloadData), ".harmful"),
    ]),
  ];
}

function describeJob(job) {
  const isStopped = ["failed", "cancelled"].includes(job.state);
  const hint = job.retryable ? "Its file is kept." : "Its file is no longer stored. Upload it again to go on.";
  return [job.message && formatSentence(job.message), isStopped && hint].filter(Boolean).join(" ");
}

const renderJobRow = (job, reloadData) =>
  h(
    "li.line",
    h(
      "div.grow.lines",
      h("div.row", h("strong.cut", job.camera), createBadge(...STATE_BADGES[job.state])),
      h("span.muted", `Starts ${formatDateTime(job.start)}`),
      describeJob(job) && h("span.hint", describeJob(job)),
    ),
    job.state === "running" && h("progress", { "aria-label": "Analysis" }),
    h(
      "div.row",
      job.state === "done" &&
        h("a.button", { href: appendQuery("#/search", { camera: job.camera, since: job.start }) }, "See who was there"),
      hasRole("operator") && createJobActions(job, reloadData),
    ),
  );

export async function renderJobList(signal) {
  const list = h("ul.card");
  const emptyState = renderEmptyState(
    "upload",
    "No recordings",
    hasRole("operator")
      ? "Upload a video, and the people in it can be searched like any others."
      : "An operator can upload them.",
  );
  async function reloadData() {
    const { items } = await getJson("jobs", { limit: MAX_JOB_COUNT }, signal);
    // Progress is updated in the existing row, so that a poll neither closes its menu nor replaces a clicked button.
    reconcileChildren(
      list,
      items,
      (job) => renderJobRow(job, reloadData),
      ({ state, start, message, retryable }) => [state, start, message, retryable],
    );
    items.forEach((job, index) => {
      const progressBar = list.children[index].querySelector("progress");
      if (progressBar && job.progress !== null) progressBar.value = job.progress;
    });
    list.hidden = !items.length;
    emptyState.hidden = items.length > 0;
  }
  await reloadData();
  runPeriodically(1000, signal, reloadData);
  return [list, emptyState];
}
