// A camera tile: the latest preview frame, with a button over each person.

import { getCameraPath, getJson } from "../lib/api.js";
import { createIcon, formatPercent, formatSentence, h, setChildren } from "../lib/dom.js";
import { navigateTo } from "../lib/navigation.js";
import { createBadge, createButton } from "../components/controls.js";
import { getDisplayName, getSearchUrl } from "../components/people.js";
import { searchByImage } from "./search.js";

const FRAME_INTERVAL_MILLISECONDS = 150;
const RETRY_MILLISECONDS = 1500;
const TIMEOUT_MILLISECONDS = 10_000;
const STATE_BADGES = {
  live: ["Live", ".good"],
  connecting: ["Connecting"],
  paused: ["Paused"],
  offline: ["Offline", ".bad"],
};

export const renderStateBadge = (camera) => createBadge(...STATE_BADGES[camera.state]);

function getPlaceholderMessage({ state, reason }) {
  if (state === "offline")
    return `${formatSentence(reason ?? "it is offline")} Check its address, power and network. It is tried again by itself.`;
  return state === "paused" ? "Paused. An admin can resume it under Cameras." : "Waiting for a picture…";
}

// The Content Security Policy does not allow fetch() on data URLs.
function decodeJpegDataUrl(dataUrl) {
  const base64 = dataUrl.split(",")[1];
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new File([bytes], "live.jpg");
}

export class CameraTile {
  nextRefreshTime = 0;
  #boxes = new Map();
  #isPressed = false;
  #image = h("img", { alt: "" });
  #frameContainer = h("div.stage", { hidden: true }, this.#image);
  #message = h("p.message");
  #status = h("span");

  constructor(camera) {
    const enlargeButton = createButton(
      createIcon("enlarge"),
      () => {
        enlargeButton.ariaPressed = this.node.classList.toggle("large");
        this.node.scrollIntoView({ block: "nearest" });
      },
      ".quiet.square",
      { "aria-label": `Enlarge ${camera.name}`, "aria-pressed": false },
    );
    this.node = h(
      "figure.tile",
      { "aria-label": camera.name },
      h("div.screen", this.#frameContainer, this.#message, h("span.held", "Held still while you choose")),
      h("figcaption.row", h("strong.grow.cut", camera.name), this.#status, enlargeButton),
    );
    this.#frameContainer.onpointerdown = () => (this.#isPressed = true);
    this.#frameContainer.onpointerup = () => (this.#isPressed = false);
    this.#frameContainer.onpointerleave = () => (this.#isPressed = false);
  }

  setCamera(camera) {
    this.camera = camera;
    setChildren(this.#status, renderStateBadge(camera));
    if (camera.state !== "live" || !this.#message.textContent) this.#showMessage(getPlaceholderMessage(camera));
  }

  /** Hide the frame, so that a stale frame is not mistaken for a live one. */
  clearFrame() {
    if (!this.#isFrozen()) this.#showMessage(getPlaceholderMessage(this.camera));
  }

  async refreshFrame(signal) {
    this.nextRefreshTime = Infinity;
    let delayMilliseconds = FRAME_INTERVAL_MILLISECONDS;
    try {
      if (this.camera.state === "live" && !this.#isFrozen()) {
        const requestSignal = AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MILLISECONDS)]);
        await this.#renderFrame(await getJson(`${getCameraPath(this.camera.name)}/view`, {}, requestSignal));
      }
    } catch (error) {
      delayMilliseconds = RETRY_MILLISECONDS;
      const hasErrorMessage = error.status !== undefined && error.status !== 409;
      this.#showMessage(hasErrorMessage ? formatSentence(error.message) : getPlaceholderMessage(this.camera));
    }
    this.nextRefreshTime = performance.now() + delayMilliseconds;
  }

  /** Updates are suspended while the pointer is pressed or a box has keyboard focus, so that the target cannot move. */
  #isFrozen() {
    return this.#isPressed || Boolean(this.#frameContainer.querySelector(":focus-visible"));
  }

  #showMessage(text) {
    this.#frameContainer.hidden = true;
    setChildren(this.#message, text);
    this.#message.hidden = false;
  }

  async #renderFrame(preview) {
    const image = h("img", { src: preview.image, alt: "" });
    await image.decode(); // Decode first, so that the image and its boxes are updated together.
    if (this.#isFrozen() || this.camera.state !== "live") return;
    this.#image.replaceWith(image);
    this.#image = image;
    this.#frameContainer.style.setProperty("--ratio", preview.width / preview.height);
    this.#frameContainer.hidden = false;
    this.#message.hidden = true;

    const boxes = new Map();
    preview.people.forEach((person, index) => {
      const key = person.sighting_id ?? `new ${index}`;
      const node = this.#boxes.get(key) ?? this.#frameContainer.appendChild(h("button.box"));
      boxes.set(key, node);
      this.#updateBox(node, person, preview);
    });
    for (const [key, node] of this.#boxes) if (!boxes.has(key)) node.remove();
    this.#boxes = boxes;
  }

  #updateBox(node, { box, identity, sighting_id }, preview) {
    const [x1, y1, x2, y2] = box.map((value, index) =>
      Math.min(1, Math.max(0, value / (index % 2 ? preview.height : preview.width))),
    );
    // Smaller boxes get a higher z-index, so that they stay clickable.
    const zIndex = Math.round(100 - 99 * (x2 - x1) * (y2 - y1));
    Object.assign(node.style, {
      left: formatPercent(x1),
      top: formatPercent(y1),
      width: formatPercent(x2 - x1),
      height: formatPercent(y2 - y1),
      zIndex,
    });
    node.classList.toggle("named", Boolean(identity?.name));
    node.classList.toggle("at-top", y1 < 0.08);
    node.ariaLabel = `Find ${identity ? getDisplayName(identity) : "this person"}`;
    setChildren(node, identity && h("span.cut", identity.name ?? String(identity.id)));
    node.onclick = () => {
      if (sighting_id) return navigateTo(getSearchUrl(sighting_id));
      const scale = this.#image.naturalWidth / preview.width;
      searchByImage(
        decodeJpegDataUrl(preview.image),
        box.map((value) => value * scale),
      );
    };
  }
}
