// The editor for a camera's ignore regions. Vertices are [x, y] fractions of the frame size.

import { getCameraPath, getJson, patchJson } from "../lib/api.js";
import { createSvgElement, formatCount, formatPercent, h, setChildren } from "../lib/dom.js";
import { createButton } from "../components/controls.js";
import { openFormDialog } from "../components/dialogs.js";

const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const CURSOR_STEP = 0.05;
const FINE_CURSOR_STEP = 0.01;
const CLOSING_DISTANCE = 0.025;

const clampFraction = (fraction) => Number(Math.min(1, Math.max(0, fraction)).toFixed(4));
const getPositionAttributes = ([x, y]) => ({ style: { left: formatPercent(x), top: formatPercent(y) } });

export async function openRegionEditor(cameraName, onDone) {
  const camera = await getJson(getCameraPath(cameraName));
  const preview = await getJson(`${getCameraPath(camera.name)}/view`).catch((error) => {
    if (![409, 503].includes(error.status)) throw error;
  });
  const regions = [...camera.ignore];
  let vertices = [];
  let cursor = [0.5, 0.5];
  const overlay = h("div");
  const status = h("span.hint.grow.cut", { role: "status" });
  const removeButtons = h("div.row");
  const finishButton = createButton("Finish area", finishRegion);
  const undoButton = createButton("Undo corner", undoVertex);
  const canvas = h(
    "div.board",
    { tabindex: 0, role: "application", "aria-label": "Picture to draw on", "data-first": true, onclick, onkeydown },
    preview && h("img", { src: preview.image, alt: "", draggable: "false" }),
    overlay,
  );
  canvas.style.setProperty("--ratio", preview ? preview.width / preview.height : 16 / 9);

  function renderEditor() {
    const computeCentroid = (region) =>
      [0, 1].map((axis) => region.reduce((sum, vertex) => sum + vertex[axis], 0) / region.length);
    setChildren(
      overlay,
      createSvgElement(
        "svg",
        { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
        regions.map((region) => createSvgElement("polygon", { points: region.join(" ") })),
        createSvgElement("polyline", { points: vertices.join(" ") }),
      ),
      regions.map((region, index) =>
        h("span.number", getPositionAttributes(computeCentroid(region)), String(index + 1)),
      ),
      vertices.map((vertex) => h("span.corner", getPositionAttributes(vertex))),
      h("span.cursor", getPositionAttributes(cursor)),
    );
    setChildren(status, vertices.length ? formatCount(vertices.length, "corner") : formatCount(regions.length, "area"));
    setChildren(
      removeButtons,
      regions.map((_, index) => createButton(`Remove area ${index + 1}`, () => removeRegion(index), ".quiet")),
    );
    finishButton.disabled = vertices.length < 3;
    undoButton.disabled = !vertices.length;
  }
  function undoVertex() {
    vertices.pop();
    renderEditor();
  }
  function removeRegion(index) {
    regions.splice(index, 1);
    renderEditor();
    canvas.focus();
  }
  function finishRegion() {
    if (vertices.length < 3) return;
    regions.push(vertices);
    vertices = [];
    renderEditor();
  }
  /** Apply this dialog's additions and removals to the currently stored regions. */
  async function mergeSavedRegions() {
    const savedCamera = await getJson(getCameraPath(cameraName));
    const containsRegion = (list, region) => list.some((other) => String(other) === String(region));
    const removedRegions = camera.ignore.filter((region) => !containsRegion(regions, region));
    const addedRegions = regions.filter((region) => !containsRegion([...camera.ignore, ...savedCamera.ignore], region));
    regions.splice(
      0,
      regions.length,
      ...savedCamera.ignore.filter((region) => !containsRegion(removedRegions, region)),
      ...addedRegions,
    );
    Object.assign(camera, savedCamera);
    renderEditor();
  }
  function addVertex() {
    const isNearCursor = (vertex) =>
      vertex && Math.hypot(vertex[0] - cursor[0], vertex[1] - cursor[1]) < CLOSING_DISTANCE;
    if (isNearCursor(vertices[0]) || isNearCursor(vertices.at(-1))) return finishRegion();
    vertices.push(cursor);
    renderEditor();
  }
  function onclick(event) {
    const bounds = canvas.getBoundingClientRect();
    cursor = [(event.clientX - bounds.left) / bounds.width, (event.clientY - bounds.top) / bounds.height].map(
      clampFraction,
    );
    addVertex();
  }
  function onkeydown(event) {
    if (event.key in ARROW_DIRECTIONS)
      cursor = cursor.map((fraction, axis) =>
        clampFraction(fraction + ARROW_DIRECTIONS[event.key][axis] * (event.shiftKey ? FINE_CURSOR_STEP : CURSOR_STEP)),
      );
    else if (event.key === " ") addVertex();
    else if (event.key === "Enter") finishRegion();
    else if (event.key === "Backspace") vertices.pop();
    else return;
    event.preventDefault();
    renderEditor();
  }

  renderEditor();
  openFormDialog({
    title: `Areas to ignore on ${camera.name}`,
    content: [
      h("p", "Click the corners around a poster, a mirror or the street. Nobody whose middle is inside is tracked."),
      !preview && h("p.notice", "The camera has no picture now. Come back when it is live to see what you draw on."),
      canvas,
      h("div.row", status, undoButton, finishButton),
      removeButtons,
      h("p.hint", "By keyboard: arrows move, Space sets a corner, Enter finishes the area."),
    ],
    action: "Save areas",
    wide: true,
    async submit() {
      finishRegion();
      if (vertices.length) throw new Error("An area needs three corners. Add more, or undo these.");
      try {
        await patchJson(getCameraPath(camera.name), { ignore: regions }, camera.version);
      } catch (error) {
        if (error.status !== 412) throw error;
        await mergeSavedRegions();
        throw new Error(
          "Someone else has changed these areas. Their changes are now shown with yours. Check them, then save again.",
        );
      }
      await onDone();
    },
  });
}
