// Dialogs that register an identity from images, and add images to a named identity.

import { patchJson, postForm } from "../lib/api.js";
import { createIcon, formatSentence, h, setChildren } from "../lib/dom.js";
import { navigateTo } from "../lib/navigation.js";
import { parseInputValue } from "../lib/time.js";
import {
  createButton,
  createCheckboxLabel,
  createField,
  createFileChooser,
  createNameInput,
} from "../components/controls.js";
import { openFormDialog } from "../components/dialogs.js";
import { createDuplicatePrompt } from "../components/duplicates.js";
import { getDisplayName, getPersonUrl, renderCrop } from "../components/people.js";

const MAX_IMAGE_COUNT = 32;

// crypto.randomUUID is missing on pages that are served over plain HTTP.
const createIdempotencyKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** A list of images, each with a selected person. `renderExistingAction` renders a control for a registered match. */
function createImageList(renderExistingAction) {
  const entries = new Set();
  const list = h("div.stack");
  const captureTimeInput = h("input", { type: "datetime-local" });
  let requestQueue = Promise.resolve(); // Requests are sequential, to leave connections free for the rest of the page.

  function renderEntry(entry, people, errorMessage) {
    if (people.length === 1) entry.person = people[0];
    const registeredMatch = entry.person?.matches.find((match) => match.confident && match.identity.name);
    const selectPerson = (person, index) => {
      entry.person = person;
      renderEntry(entry, people);
      entry.node.querySelectorAll(".pick")[index].focus();
    };
    setChildren(
      entry.node,
      h(
        "div.picks",
        people.map((person, index) =>
          people.length === 1
            ? renderCrop(person.crop, "The person in this photo")
            : createButton(renderCrop(person.crop), () => selectPerson(person, index), ".pick", {
                "aria-label": `Person ${index + 1} from the left`,
                "aria-pressed": person === entry.person,
              }),
        ),
      ),
      h(
        "div.grow.lines",
        h("strong.cut", entry.file.name),
        h(
          "span.muted",
          errorMessage ??
            (people.length > 1
              ? "Pick the person."
              : !people.length && "Nobody was found in it. Use a photo of the whole body."),
        ),
        registeredMatch &&
          h("span.muted", `This looks like ${registeredMatch.identity.name}, who is already registered.`),
        registeredMatch && renderExistingAction?.(registeredMatch.identity),
      ),
      createButton("Remove", () => entries.delete(entry) && entry.node.remove(), ".quiet"),
    );
  }
  function addImage(file, person) {
    if (entries.size >= MAX_IMAGE_COUNT) return;
    const entry = { file, node: h("div.row.photo", h("span.spinner"), `Looking at ${file.name}…`) };
    entry.headers = { "Idempotency-Key": createIdempotencyKey() };
    entries.add(entry);
    list.append(entry.node);
    if (person) return renderEntry(entry, [person]);
    requestQueue = requestQueue
      .then(() => postForm("search", { image: file, crops: true, k: 1 }))
      .then(
        ({ people }) => renderEntry(entry, people),
        (error) => renderEntry(entry, [], formatSentence(error.message)),
      );
  }
  /** Call `saveImage` for each image and its box. Saved images are removed from the list, so a retry skips them. */
  async function storeImages(saveImage) {
    await requestQueue;
    if (!entries.size) throw new Error("Choose at least one photo.");
    if ([...entries].some((entry) => !entry.person))
      throw new Error("Pick a person in each photo, or remove the photo.");
    for (const entry of entries) {
      await saveImage(
        { images: entry.file, box: entry.person.box.join(), taken: parseInputValue(captureTimeInput.value) },
        entry.headers,
      );
      entries.delete(entry);
      entry.node.remove();
    }
  }
  const addImages = (files) => files.forEach((file) => addImage(file));
  const chooserRow = h(
    "div.row",
    createFileChooser([createIcon("image"), "Choose photos"], addImages, "", true),
    h("span.hint", "Whole body, in today's clothes. Only the person's crop is kept."),
  );
  const hint = "A photo matches sightings around this time. If empty, it is the time in the file, or else now.";
  return {
    nodes: [list, chooserRow, createField("Taken at", captureTimeInput, hint)],
    addImage,
    addImages,
    storeImages,
    getImageCount: () => entries.size,
  };
}

const uploadImage = (identity, imageFields, headers) =>
  postForm(`identities/${identity.id}/images`, imageFields, undefined, headers);

export function openRegisterDialog(initialEntry) {
  const nameInput = createNameInput();
  const watchedCheckbox = h("input", { type: "checkbox" });
  const renderExistingAction = (existing) =>
    createButton(`Add the photos to ${getDisplayName(existing)}`, () => addImagesToIdentity(existing));
  const imageList = createImageList(renderExistingAction);
  const duplicatePrompt = createDuplicatePrompt(nameInput, renderExistingAction);
  let identity;

  async function addImagesToIdentity(existing) {
    await imageList.storeImages((imageFields, headers) => uploadImage(existing, imageFields, headers));
    if (watchedCheckbox.checked) await patchJson(`identities/${existing.id}`, { watched: true });
    dialog.close();
    navigateTo(getPersonUrl(existing.id));
  }
  async function saveImage(imageFields, headers) {
    if (identity) return uploadImage(identity, imageFields, headers);
    const form = {
      ...imageFields,
      name: nameInput.value,
      watched: watchedCheckbox.checked,
      allow_duplicate: duplicatePrompt.isAllowed(),
    };
    identity = await postForm("identities", form, undefined, headers).catch((error) => {
      // An earlier attempt was stored although its response was lost, and the form has been edited since.
      if (error.code === "idempotency_key_reused") return { id: error.details.identity_id };
      throw error;
    });
  }
  async function submitRegistration() {
    try {
      if (!identity || imageList.getImageCount()) await imageList.storeImages(saveImage);
      const details = { name: nameInput.value.trim(), watched: watchedCheckbox.checked };
      if (identity.name !== details.name || identity.watched !== details.watched)
        await patchJson(`identities/${identity.id}`, { ...details, allow_duplicate: duplicatePrompt.isAllowed() });
    } catch (error) {
      throw await duplicatePrompt.handleError(error);
    }
    navigateTo(getPersonUrl(identity.id));
  }
  if (initialEntry) imageList.addImage(initialEntry.file, initialEntry.person);
  const dialog = openFormDialog({
    title: "Register a person",
    content: [
      createField("Name", nameInput),
      imageList.nodes,
      createCheckboxLabel("Alert me when they are seen", watchedCheckbox),
      duplicatePrompt.node,
    ],
    action: "Register",
    submit: submitRegistration,
  });
  dialog.addEventListener("files", (event) => imageList.addImages(event.detail));
}

export function openAddImagesDialog(identity, onDone) {
  const imageList = createImageList();
  openFormDialog({
    title: `Add photos of ${identity.name}`,
    content: imageList.nodes,
    action: "Add photos",
    submit: () =>
      imageList.storeImages((imageFields, headers) => uploadImage(identity, imageFields, headers)).then(onDone),
  }).addEventListener("files", (event) => imageList.addImages(event.detail));
}
