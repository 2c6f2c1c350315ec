// Small parts that every section uses.

import { h } from "./dom.js";

// Each level has a shape of its own, so that none depends on colour.
const SHAPES = {
  ok: ["M8 1a7 7 0 1 0 0 14A7 7 0 0 0 8 1z", "M5 8.2l2.1 2.1L11 6"],
  warning: ["M8 1.2 15.4 14.4H.6z", "M8 6.2v3.3M8 12.1v.1"],
  critical: ["M2 2h12v12H2z", "M5.5 5.5l5 5M10.5 5.5l-5 5"],
  unknown: ["M8 .6 15.4 8 8 15.4.6 8z", "M5.5 8h5"],
};

export function icon(level) {
  const [outline, sign] = SHAPES[level] ?? SHAPES.unknown;
  const attributes = { viewBox: "0 0 16 16", "aria-hidden": "true" };
  return h("svg.icon", attributes, h("path.outline", { d: outline }), h("path.sign", { d: sign }));
}

export const status = (level, label) =>
  h("span.status", { class: level }, icon(level), h("span", label));

/** The exporter's text, in which what stands between backticks is a command. */
export const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, position) => (position % 2 ? h("code", part) : part));

/** The last `numbers` columns are aligned to the right. */
export function table(headings, rows, numbers) {
  const kind = (column) => ({ class: column >= headings.length - numbers && "number" });
  const row = (tag, cells) =>
    h(
      "tr",
      cells.map((cell, column) => h(tag, kind(column), cell)),
    );
  return h(
    "table",
    h("thead", row("th", headings)),
    h(
      "tbody",
      rows.map((cells) => row("td", cells)),
    ),
  );
}

/** Names and their values. One with no value is left out. */
export const definitions = (rows) =>
  Object.entries(rows).map(([name, value]) =>
    value ? [h("dt", name), h("dd", value)] : [null, null],
  );
