// Sign-in and sign-out. The API key is exchanged for an HttpOnly session cookie, and is never stored.

import { deleteResource, getJson, sendRequest } from "./api.js";
import { h, setChildren } from "./dom.js";
import { createField, createForm } from "../components/controls.js";

const ROLES = ["viewer", "operator", "admin"];
const EXPIRED_LINK_MESSAGE = "That link has been used or has expired. Enter a key, or make a new link.";

export let currentUser;
export const hasRole = (role) => ROLES.indexOf(currentUser.role) >= ROLES.indexOf(role);

const createSession = (secret) => sendRequest("POST", "session", { headers: { Authorization: `Bearer ${secret}` } });

function ignoreUnauthorized(error) {
  if (error.status !== 401) throw error;
}

function promptForKey(root, notice) {
  return new Promise((resolve) => {
    const keyInput = h("input", { type: "password", required: true, autocomplete: "off" });
    async function submitKey() {
      const secret = keyInput.value.trim();
      const session = /^[!-~]+$/.test(secret) && (await createSession(secret).catch(ignoreUnauthorized));
      if (!session) throw new Error("That key is not known here. Check it, or ask an admin for a new one.");
      resolve(session);
    }
    setChildren(
      root,
      h(
        "section.card.sign-in",
        h("img", { src: "page/icon.svg", alt: "", width: 44, height: 44 }),
        h("h1", "Sign in to crosscam"),
        notice && h("p.notice", notice),
        createForm(submitKey, [createField("Key", keyInput)], [h("button.primary", "Sign in")]),
        h("p.hint", "No key? Ask an admin, or run ", h("code", "crosscam keys link"), " on the service's machine."),
      ),
    );
    keyInput.focus();
  });
}

/** Resolves once a session exists: from a sign-in link, from the cookie, or from a key that the user enters. */
export async function signIn(root) {
  const code = location.hash.match(/^#sign-in=([\w-]*)/)?.[1];
  if (code !== undefined) history.replaceState(null, "", location.pathname);
  currentUser = code && (await createSession(code).catch(ignoreUnauthorized));
  currentUser ||= await getJson("session").catch(ignoreUnauthorized);
  currentUser ||= await promptForKey(root, code && EXPIRED_LINK_MESSAGE);
}

export async function signOut() {
  await deleteResource("session").catch(ignoreUnauthorized);
  location.replace(location.pathname);
}
