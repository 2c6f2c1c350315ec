// A small chart of one reading. Time without a reading is a gap, not a line.

import { h } from "./dom.js";
import { SPAN_MS } from "./feed.js";
import { age } from "./format.js";

const WIDTH = 300;
const HEIGHT = 100;
const MIN_SPAN_MS = 30_000;

/** The time axis that all charts share. It widens to five minutes as history builds up. */
export function timeAxis(feed) {
  const end = feed.stale ? feed.now : feed.snapshot.last_update_ms;
  const known = end - (feed.points[0]?.time ?? end);
  return { end, span: Math.min(SPAN_MS, Math.max(MIN_SPAN_MS, known)), gap: feed.patience };
}

/** `samples` are [time, value or null]. `describe` turns a value into text. */
export function chart({ samples, axis, range: [low, high], label, describe }) {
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
  const onpointermove = (event) => showReadout(event, runs.flat(), axis, describe);
  return h(
    "div.chart",
    { role: "img", "aria-label": `${label}: ${extent}`, onpointermove },
    drawing,
  );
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

function showReadout({ currentTarget: node, clientX }, samples, axis, describe) {
  const box = node.getBoundingClientRect();
  const share = clamp((clientX - box.left) / box.width);
  const ago = (1 - share) * axis.span;
  const distance = ([time]) => Math.abs(axis.end - ago - time);
  const [nearest] = samples
    .filter((s) => distance(s) < axis.gap / 2)
    .sort((a, b) => distance(a) - distance(b));
  node.style.setProperty("--pointer", `${share * 100}%`);
  node.dataset.readout = `${nearest ? describe(nearest[1]) : "no reading"}, ${age(ago)} ago`;
}
