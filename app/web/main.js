// The entry point: sign-in, the navigation bar, and hash-based routing.

import { createIcon, h, setChildren } from "./lib/dom.js";
import { startEventStream, subscribeToEvents } from "./lib/events.js";
import { currentUser, hasRole, signIn, signOut } from "./lib/session.js";
import { createButton } from "./components/controls.js";
import { closeDialogs } from "./components/dialogs.js";
import { loadContent, renderEmptyState, renderErrorState } from "./components/states.js";
import { renderAdminView } from "./views/admin.js";
import { renderAlertsView, subscribeToAlerts, unreadBadge } from "./views/alerts.js";
import { renderCamerasView } from "./views/cameras.js";
import { renderLiveView } from "./views/live.js";
import { renderPeopleView } from "./views/people.js";
import { renderPersonView } from "./views/person.js";
import { hasResults, installImageDropHandlers, renderSearchView } from "./views/search.js";

// `render` takes {id, params, signal} and resolves to the view's content. The signal aborts on navigation.
const VIEWS = {
  live: { title: "Live", render: renderLiveView, showsPeople: true },
  search: { title: "Search", render: renderSearchView, showsPeople: true, handlesErasure: hasResults },
  people: {
    title: "People",
    render: (route) => (route.id ? renderPersonView(route) : renderPeopleView(route)),
    showsPeople: true,
  },
  alerts: { title: "Alerts", render: renderAlertsView, showsPeople: true },
  cameras: { title: "Cameras", render: renderCamerasView },
  admin: { title: "Admin", render: renderAdminView, role: "admin" },
};

const root = document.getElementById("view");
const navigationBar = document.getElementById("bar");
const isViewAllowed = (entry) => hasRole(entry.role ?? "viewer");
const NOT_FOUND_VIEW = {
  title: "Not found",
  render: async () =>
    renderEmptyState(
      "warning",
      "There is nothing here",
      "The address is wrong, or your role cannot open it.",
      h("a.button", { href: "#/live" }, "Go to the live wall"),
    ),
};
let currentView = NOT_FOUND_VIEW;
let abortController;

function renderCurrentView() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, id] = (path || "live").split("/");
  currentView = Object.hasOwn(VIEWS, name) && isViewAllowed(VIEWS[name]) ? VIEWS[name] : NOT_FOUND_VIEW;
  document.title = `${currentView.title} · crosscam`; // Never a person's name, which the browser history would store.
  for (const link of navigationBar.querySelectorAll("nav a"))
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  closeDialogs();
  return loadContent(root, () => {
    abortController?.abort();
    abortController = new AbortController();
    return currentView.render({ id, params: new URLSearchParams(query), signal: abortController.signal });
  });
}

function focusView() {
  root.tabIndex = -1;
  root.focus({ preventScroll: true });
}

function renderNavigationBar() {
  const links = Object.entries(VIEWS)
    .filter(([, entry]) => isViewAllowed(entry))
    .map(([name, entry]) =>
      h("a", { href: `#/${name}` }, createIcon(name), entry.title, name === "alerts" && unreadBadge),
    );
  setChildren(
    navigationBar,
    createButton("Skip to the content", focusView, ".skip"),
    h("span.brand", h("img", { src: "page/icon.svg", alt: "", width: 26, height: 26 }), "crosscam"),
    h("nav", { "aria-label": "Views" }, links),
    h("span.caller.muted.cut", `${currentUser.name} · ${currentUser.role}`),
    createButton("Sign out", signOut, ".quiet"),
  );
  navigationBar.hidden = false;
}

/** Re-render the view, since it may show the erased person under an id that was merged. Searches are not repeated. */
function handleErasure() {
  for (const errorToast of document.querySelectorAll(".toast.failure")) errorToast.remove();
  if (currentView.showsPeople && !currentView.handlesErasure?.()) renderCurrentView();
}

async function startApp() {
  addEventListener("hashchange", () => location.hash.startsWith("#sign-in=") && location.reload());
  await signIn(root);
  renderNavigationBar();
  addEventListener("signed-out", () => location.reload(), { once: true });
  addEventListener("hashchange", () => {
    if (location.hash.startsWith("#sign-in=")) return;
    renderCurrentView();
    scrollTo(0, 0);
    focusView();
  });
  installImageDropHandlers();
  subscribeToAlerts();
  subscribeToEvents(["identity_erased", "identity_unregistered", "missed"], handleErasure);
  subscribeToEvents("connection", (isConnected) => (document.getElementById("connection").hidden = isConnected));
  startEventStream();
  renderCurrentView();
}

startApp().catch((error) =>
  setChildren(
    root,
    renderErrorState(error, () => location.reload()),
  ),
);
