// Server-sent events. Tabs share a stream where Web Locks exist, since browsers allow only 6 connections per origin.

import { appendQuery, getJson } from "./api.js";
import { runPeriodically, sleep } from "./time.js";

export const IDENTITY_EVENT_KINDS = [
  "sighting_appeared",
  "sighting_moved",
  "identity_merged",
  "identity_split",
  "identity_changed",
];
const EVENT_KINDS = [...IDENTITY_EVENT_KINDS, "alert", "watch_expired", "identity_unregistered", "identity_erased"];
const RETRY_MILLISECONDS = 2000;

const eventBus = new EventTarget();
const tabChannel = new BroadcastChannel(`crosscam ${location.pathname}`);
let lastEventId;

function dispatchLocalEvent({ kind, details, id }) {
  lastEventId = id || lastEventId;
  eventBus.dispatchEvent(new CustomEvent(kind, { detail: details }));
}
tabChannel.onmessage = (message) => dispatchLocalEvent(message.data);

/** `kinds` are the service's event kinds, "connection" (a boolean), or "missed" (events may have been lost). */
export function subscribeToEvents(kinds, listener, signal) {
  for (const kind of [kinds].flat()) eventBus.addEventListener(kind, (event) => listener(event.detail), { signal });
}

/** Call `reload` after events whose details satisfy `isRelevant`, at most once per second. */
export function reloadOnEvents(kinds, signal, reload, isRelevant = () => true) {
  let isStale = false;
  subscribeToEvents(kinds, (details) => (isStale ||= isRelevant(details)), signal);
  runPeriodically(1000, signal, async () => {
    if (!isStale) return;
    isStale = false;
    await reload().catch(() => (isStale = true));
  });
}

function broadcastEvent(kind, details, id) {
  dispatchLocalEvent({ kind, details, id });
  if (navigator.locks) tabChannel.postMessage({ kind, details, id });
}

/** Resolves when the stream closes: to true if it had opened. */
function readEventStream(onOpen) {
  return new Promise((resolve) => {
    const source = new EventSource(appendQuery("v1/events", { after: lastEventId }));
    let hasOpened = false;
    source.onopen = () => {
      hasOpened = true;
      onOpen();
    };
    source.onerror = () => {
      source.close();
      resolve(hasOpened);
    };
    for (const kind of EVENT_KINDS) {
      source.addEventListener(kind, (event) => broadcastEvent(kind, JSON.parse(event.data), event.lastEventId));
    }
  });
}

async function runReconnectLoop() {
  let rejectionCount = 0;
  let isReconnecting = false;
  while (true) {
    const hasOpened = await readEventStream(() => {
      broadcastEvent("connection", true);
      if (isReconnecting && !lastEventId) broadcastEvent("missed");
    });
    // EventSource does not expose the status of a failure. A regular request does, and detects an expired session.
    const isReachable = await getJson("jobs", { limit: 1 }).then(
      () => true,
      () => false,
    );
    rejectionCount = isReachable && !hasOpened ? rejectionCount + 1 : 0;
    if (rejectionCount > 1) lastEventId = undefined; // The events after this id are no longer stored.
    if (!hasOpened || !isReachable) broadcastEvent("connection", false);
    await sleep(RETRY_MILLISECONDS);
    isReconnecting = true;
  }
}

export function startEventStream() {
  if (navigator.locks) navigator.locks.request(tabChannel.name, runReconnectLoop);
  else runReconnectLoop();
}
