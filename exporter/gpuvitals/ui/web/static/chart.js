// A small chart of one reading. Time without a reading is a gap, not a line.

import { h } from "./dom.js";
import { SPAN_MS } from "./feed.js";
import { redraw } from "./view.js";

const WIDTH = 300;
const HEIGHT = 100;
const MIN_SPAN_MS = 30_000;
const KEY_STEP = 1 / 30;
const KEYS = { ArrowLeft: -KEY_STEP, ArrowRight: KEY_STEP, Home: -1, End: 1 };

/** The chart that is being read, and how far across it, as {id, share}. */
let cursor = null;

/** The time axis that all charts share. It widens to five minutes as history builds up. */
export function timeAxis(feed) {
  const end = feed.stale ? feed.now : feed.snapshot.last_update_ms;
  const known = end - (feed.points[0]?.time ?? end);
  return { end, span: Math.min(SPAN_MS, Math.max(MIN_SPAN_MS, known)), gap: feed.patience };
}

/** `samples` are [time, value or null]. `describe` turns a value into text. */
export function chart({ id, samples, axis, range: [low, high], label, describe }) {
  const x = (time) => (WIDTH * (1 - (axis.end - time) / axis.span)).toFixed(1);
  const y = (value) => (HEIGHT * (1 - clamp((value - low) / (high - low || 1)))).toFixed(1);
  const runs = unbrokenRuns(samples, axis.gap);
  const through = (run) => run.map(([time, value]) => `${x(time)} ${y(value)}`).join("L");
  const line = runs.map((run) => `M${through(run)}h0`);
  const area = runs.map((run) => `M${x(run[0][0])} ${HEIGHT}L${through(run)}V${HEIGHT}z`);
  const drawing = h(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path.area", { d: area.join("") }),
    h("path.line", { d: line.join("") }),
  );
  const values = runs.flat().map(([, value]) => value);
  const extent = values.length
    ? `from ${describe(Math.min(...values))} to ${describe(Math.max(...values))}`
    : "no readings";
  const share = cursor?.id === id ? cursor.share : null;
  const reading = readout(share ?? 1, runs.flat(), axis, describe);
  const attributes = {
    role: "slider",
    tabindex: 0,
    "aria-label": `${label}: ${extent}`,
    "aria-valuenow": Math.round((share ?? 1) * 100),
    "aria-valuetext": reading,
    "--pointer": `${(share ?? 1) * 100}%`,
    ...controls(id),
  };
  return h("div.chart", attributes, drawing, share != null && h("span.readout", reading));
}

function controls(id) {
  const move = (share) => {
    cursor = { id, share: clamp(share) };
    redraw();
  };
  const leave = () => {
    if (cursor?.id === id) cursor = null;
    redraw();
  };
  const point = ({ currentTarget, clientX }) => {
    const box = currentTarget.getBoundingClientRect();
    move((clientX - box.left) / box.width);
  };
  return {
    onpointerdown: point,
    onpointermove: point,
    // A finger leaves as it lifts, so its readout stays until the focus moves on.
    onpointerleave: (event) => {
      if (event.pointerType === "mouse") leave();
    },
    onpointercancel: leave,
    onfocus: () => move(cursor?.id === id ? cursor.share : 1),
    onblur: leave,
    onclick: (event) => event.stopPropagation(),
    onkeydown: (event) => {
      if (event.key === "Escape") leave();
      if (!(event.key in KEYS)) return;
      event.preventDefault();
      move((cursor?.id === id ? cursor.share : 1) + KEYS[event.key]);
    },
  };
}

const clamp = (share) => Math.min(1, Math.max(0, share));

function unbrokenRuns(samples, gap) {
  const runs = [];
  let previous = -Infinity;
  for (const [time, value] of samples) {
    if (value != null && time - previous > gap) runs.push([]);
    if (value != null) runs.at(-1).push([time, value]);
    previous = value == null ? -Infinity : time;
  }
  return runs;
}

function readout(share, samples, axis, describe) {
  const ago = (1 - share) * axis.span;
  const distance = ([time]) => Math.abs(axis.end - ago - time);
  const [nearest] = samples
    .filter((sample) => distance(sample) < axis.gap / 2)
    .sort((a, b) => distance(a) - distance(b));
  const when = ago < 500 ? "now" : `${Math.round(ago / 1000)} s ago`;
  return `${nearest ? describe(nearest[1]) : "no reading"}, ${when}`;
}
