// A timeline with a lane for each camera, in order of first sighting, and lines between consecutive sightings.

import { createSvgElement, formatPercent, h, reconcileChildren, setChildren } from "../lib/dom.js";
import { formatDateTime, formatShortDate, formatShortTime, formatTime } from "../lib/time.js";
import { formatSightingDuration, openSightingDialog } from "../components/people.js";

const MINUTE = 60;
const HOUR = 3600;
const DAY = 86_400;
const TICK_INTERVALS_SECONDS = [
  1,
  2,
  5,
  10,
  15,
  30,
  MINUTE,
  2 * MINUTE,
  5 * MINUTE,
  10 * MINUTE,
  15 * MINUTE,
  30 * MINUTE,
  HOUR,
  2 * HOUR,
  3 * HOUR,
  6 * HOUR,
  12 * HOUR,
  DAY,
  2 * DAY,
  7 * DAY,
];
const MAX_TICKS = 6;
const MIN_DRAG_PIXELS = 6;

/** Returns [time, label] pairs at round local times. All times are in milliseconds since the epoch. */
function computeTicks(from, to) {
  const minIntervalSeconds = (to - from) / 1000 / MAX_TICKS;
  const intervalSeconds =
    TICK_INTERVALS_SECONDS.find((interval) => interval >= minIntervalSeconds) ??
    Math.ceil(minIntervalSeconds / DAY) * DAY;
  const intervalMilliseconds = intervalSeconds * 1000;
  const zoneOffsetMilliseconds = new Date(from).getTimezoneOffset() * 60_000;
  const ticks = [];
  for (
    let time =
      Math.ceil((from - zoneOffsetMilliseconds) / intervalMilliseconds) * intervalMilliseconds + zoneOffsetMilliseconds;
    time <= to;
    time += intervalMilliseconds
  ) {
    const isDateTick = intervalSeconds >= DAY || (time - zoneOffsetMilliseconds) % (DAY * 1000) === 0;
    ticks.push([
      time,
      isDateTick ? formatShortDate(time) : intervalSeconds < MINUTE ? formatTime(time) : formatShortTime(time),
    ]);
  }
  return ticks;
}

/** Calls `onSelect` with the start and end of a mouse drag, as fractions of the width of `plot`. */
function enableDragSelection(plot, onSelect) {
  const selection = plot.appendChild(h("div.stretch", { hidden: true }));
  let dragStartX;
  function getSelectedFractions(event) {
    const { left, width } = plot.getBoundingClientRect();
    return [dragStartX, event.clientX].map((x) => Math.min(1, Math.max(0, (x - left) / width))).sort((a, b) => a - b);
  }
  plot.onpointerdown = (event) => {
    if (event.pointerType !== "mouse" || event.button || event.target.closest("button")) return;
    dragStartX = event.clientX;
    plot.setPointerCapture(event.pointerId);
  };
  plot.onpointermove = (event) => {
    if (!plot.hasPointerCapture(event.pointerId)) return;
    const [from, to] = getSelectedFractions(event);
    Object.assign(selection.style, { left: formatPercent(from), width: formatPercent(to - from) });
    selection.hidden = Math.abs(event.clientX - dragStartX) < MIN_DRAG_PIXELS;
  };
  plot.onpointerup = (event) => selection.hidden || onSelect(getSelectedFractions(event));
  plot.onlostpointercapture = () => (selection.hidden = true);
}

/** `highlightedId` is a sighting id. The returned `setSightings` takes sightings sorted by start time. */
export function createTimeline(highlightedId, onZoom) {
  const layers = {
    laneLabels: h("div.lane-names"),
    axis: h("div", { "aria-hidden": true }),
    transitions: createSvgElement("svg", { class: "moves", "aria-hidden": true }),
    bars: h("div"),
  };
  const plot = h("div.plot", layers.axis, layers.transitions, layers.bars);
  const legend = h(
    "p.legend.hint",
    h("span.grow.cut", "Drag across it to zoom in."),
    h("span.key.confirmed"),
    "Confirmed",
    h("span.key"),
    "Not checked",
  );
  let from;
  let to;
  enableDragSelection(plot, (fractions) => onZoom(...fractions.map((fraction) => from + fraction * (to - from))));
  return {
    nodes: [h("div.timeline", layers.laneLabels, plot), legend],
    setSightings: (sightings) => ([from, to] = renderTimeline(layers, sightings, highlightedId)),
  };
}

/** Returns the times at the left and right edges, in milliseconds since the epoch. */
function renderTimeline({ laneLabels, axis, transitions, bars }, sightings, highlightedId) {
  const cameras = [...new Set(sightings.map((sighting) => sighting.camera))];
  const firstTime = Date.parse(sightings[0].start);
  const lastTime = Math.max(...sightings.map((sighting) => Date.parse(sighting.end)));
  const margin = Math.max(1000, (lastTime - firstTime) * 0.04);
  const from = firstTime - margin;
  const to = lastTime + margin;
  const getXFraction = (time) => (new Date(time) - from) / (to - from);
  const getLanePosition = (sighting) => formatPercent((cameras.indexOf(sighting.camera) + 0.5) / cameras.length);

  setChildren(
    laneLabels,
    cameras.map((camera) => h("span.cut", { title: camera }, camera)),
  );
  setChildren(
    axis,
    computeTicks(from, to).map(([time, text]) =>
      h("div.mark", { style: { left: formatPercent(getXFraction(time)) } }, h("span", text)),
    ),
  );

  // Draw a line only across a time gap: overlapping sightings are not a transition between cameras.
  let latestSighting = sightings[0];
  setChildren(
    transitions,
    sightings.slice(1).map((sighting) => {
      const previousSighting = latestSighting;
      if (getXFraction(sighting.end) > getXFraction(latestSighting.end)) latestSighting = sighting;
      return (
        getXFraction(sighting.start) >= getXFraction(previousSighting.end) &&
        createSvgElement("line", {
          x1: formatPercent(getXFraction(previousSighting.end)),
          y1: getLanePosition(previousSighting),
          x2: formatPercent(getXFraction(sighting.start)),
          y2: getLanePosition(sighting),
        })
      );
    }),
  );

  reconcileChildren(
    bars,
    sightings,
    () => h("button.span"),
    (sighting) => sighting.id,
  );
  sightings.forEach((sighting, index) => {
    const bar = bars.children[index];
    bar.title = `${sighting.camera}, ${formatDateTime(sighting.start)}, ${formatSightingDuration(sighting)}`;
    bar.ariaLabel = bar.title;
    bar.ariaCurrent = sighting.id === highlightedId ? "true" : null;
    bar.classList.toggle("confirmed", sighting.origin === "user");
    bar.onclick = () => openSightingDialog(sighting);
    Object.assign(bar.style, {
      left: formatPercent(getXFraction(sighting.start)),
      width: formatPercent(getXFraction(sighting.end) - getXFraction(sighting.start)),
      top: getLanePosition(sighting),
    });
  });
  return [from, to];
}
