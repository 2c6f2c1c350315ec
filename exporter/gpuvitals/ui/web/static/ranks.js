// A job's ranks: where each one's step goes or, in a job that stands still, how far each got.

import { h } from "./dom.js";
import { ABSENT, count, dotted, duration, percent, whole } from "./format.js";
import { status } from "./marks.js";
import { stateOf } from "./states.js";
import { fold } from "./view.js";

const PARTS = { dataloader: "Loader", compute: "Compute", collective: "Collectives" };
const PHASES = {
  starting: "starting",
  compute: "in compute",
  dataloader: "in its loader",
  collective: "in a collective",
  optimizer: "in the optimizer",
};
const RANKS_SHOWN = 8;
const VISIBLE_SHARE = 0.005;
const LABELLED_SHARE = 0.12;

export const isCulprit = (job, rank) => job.verdict.ranks.includes(rank.rank);

const standsStill = (job) => ["hung", "failed", "suspended"].includes(job.verdict.state);

export function rankList(job) {
  const all = fold(`ranks ${job.job_id}`);
  const culpritsFirst = [...job.ranks].sort((a, b) => isCulprit(job, b) - isCulprit(job, a));
  const shown = new Set(culpritsFirst.slice(0, all.open ? Infinity : RANKS_SHOWN));
  const longestStep = Math.max(...job.ranks.map((rank) => rank.step?.mean_ms ?? 0));
  const groups = standsStill(job) && tellingGroups(job.ranks);
  const middle = (rank) => (groups ? progress(rank, groups) : stepBar(rank, longestStep));
  return h(
    "div.ranks",
    h(
      "div.columns",
      h("span", groups ? "How far each rank got" : "Where a step goes"),
      h("div.legend", !groups && legend(job.ranks)),
      h("span.number", "Step"),
      h("span.number", job.running && !groups ? "Late by" : "State"),
    ),
    h(
      "div",
      job.ranks.filter((rank) => shown.has(rank)).map((rank) => rankRow(job, rank, middle(rank))),
    ),
    job.ranks.length > RANKS_SHOWN &&
      all.button(`Show all ${job.ranks.length} ranks`, "Show fewer ranks"),
    job.ranks.length < job.world_size &&
      h("p.muted", "For the ranks on other nodes, run ", h("code", "gpuvitals why"), "."),
  );
}

const legend = (ranks) =>
  Object.entries(PARTS)
    .filter(([part]) => ranks.some((rank) => rank.breakdown?.[part] != null))
    .map(([part, name]) => h("span", h(`i.${part}`), name));

function rankRow(job, rank, middle) {
  const culprit = isCulprit(job, rank);
  const place = rank.gpu == null ? `pid ${rank.pid}` : `GPU ${rank.gpu}`;
  const note = standing(job, rank);
  return h(
    "div.rank",
    { class: culprit && "culprit", title: `pid ${rank.pid}, ${count(rank.steps, "step")}` },
    h("span.name", h("b", `Rank ${rank.rank}`), h("span.muted", place)),
    h("div.split", middle),
    h("span.number", duration(rank.step?.mean_ms)),
    h("span.number", culprit ? status(stateOf(job).level, note) : h("span.muted", note)),
  );
}

/** How late a rank is or, when it is not moving, its state. */
function standing(job, rank) {
  if (rank.process_state !== "running") return rank.process_state;
  if (job.verdict.state === "hung") {
    if (isCulprit(job, rank)) return "stuck";
    return job.verdict.ranks.length > 0 ? "waiting" : "no progress";
  }
  if (standsStill(job)) return rank.process_state;
  return rank.lateness_seconds == null ? ABSENT : lateness(rank.lateness_seconds * 1000);
}

// Below a millisecond it is noise, and in microseconds it would look like the larger number.
const lateness = (ms) => (ms < 1 ? `${ms.toFixed(1)} ms` : duration(ms));

/** The process groups whose ranks are at different collectives, of the many that a job may have. */
function tellingGroups(ranks) {
  const first = new Map();
  const telling = new Set();
  for (const { group, enqueued } of ranks.flatMap((rank) => rank.sequence)) {
    if (!first.has(group)) first.set(group, enqueued);
    else if (first.get(group) !== enqueued) telling.add(group);
  }
  return telling;
}

function progress({ phase, steps, sequence }, groups) {
  const telling = sequence.filter(({ group }) => groups.has(group));
  const collective = ({ group, enqueued }) =>
    `collective ${whole(enqueued)}${sequence.length > 1 ? ` of group ${group}` : ""}`;
  const collectives = (telling.length > 0 ? telling : sequence.slice(0, 1)).map(collective);
  return dotted(PHASES[phase] ?? phase, `${count(steps, "step")} done`, ...collectives);
}

function stepBar({ breakdown, step }, longestStep) {
  if (!breakdown) return h("span.muted", "No step in the window");
  const parts = Object.keys(PARTS).filter((part) => breakdown[part] != null);
  const describe = (part) => `${PARTS[part]} ${percent(breakdown[part])}`;
  const segment = (part) =>
    h(
      `span.${part}`,
      { "--share": breakdown[part] * 100, title: describe(part) },
      breakdown[part] >= LABELLED_SHARE && h("em", percent(breakdown[part])),
    );
  const length = step?.mean_ms ? step.mean_ms / longestStep : 1;
  const attributes = {
    "--length": `${length * 100}%`,
    role: "img",
    "aria-label": parts.map(describe).join(", "),
  };
  return h(
    "div.bar",
    attributes,
    parts.filter((part) => breakdown[part] >= VISIBLE_SHARE).map(segment),
  );
}
