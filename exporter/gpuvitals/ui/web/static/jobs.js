// A job: its verdict, where each rank's step goes, and its latencies.

import { h } from "./dom.js";
import { ABSENT, count, duration, percent, ranges, sentence } from "./format.js";
import { status } from "./marks.js";

/** Most urgent first, as in formatters.py. */
export const STATES = {
  hung: { label: "Hung", level: "critical" },
  failed: { label: "Failed", level: "critical" },
  straggler: { label: "Straggler", level: "warning" },
  unknown: { label: "No verdict", level: "unknown" },
  suspended: { label: "Suspended", level: "unknown" },
  healthy: { label: "Healthy", level: "ok" },
  starting: { label: "Starting", level: "unknown" },
  cancelled: { label: "Cancelled", level: "unknown" },
  finished: { label: "Finished", level: "ok" },
};
const PARTS = { dataloader: "Loader", compute: "Compute", collective: "Collectives" };
const LATENCIES = {
  step: "Step",
  dataloader_wait: "Loader wait",
  all_reduce: "All-reduce",
  collective: "Any collective",
  cuda_launch: "Kernel launch",
};
const RANKS_SHOWN = 16;
const JOBS_OPEN = 2;
const VISIBLE_SHARE = 0.005;
const LABELLED_SHARE = 0.12;

const showingAllRanks = new Set();

const stateOf = (job) => STATES[job.verdict.state] ?? STATES.unknown;
const isCulprit = (job, rank) => job.verdict.ranks.includes(rank.rank);

export function byUrgency(jobs) {
  const urgency = (job) => Object.values(STATES).indexOf(stateOf(job));
  return [...jobs].sort((a, b) => b.running - a.running || urgency(a) - urgency(b));
}

/** The ranks that hold a GPU, as {uuid, rank, blame}. A culprit's blame is its job's level. */
export function tenants(jobs) {
  const tenant = (job, rank) => ({
    uuid: rank.uuid,
    rank: rank.rank,
    blame: isCulprit(job, rank) && stateOf(job).level,
  });
  const running = jobs.filter((job) => job.running);
  return running.flatMap((job) =>
    job.ranks.filter((rank) => rank.uuid).map((rank) => tenant(job, rank)),
  );
}

export function jobCard(job, position, redraw) {
  const { label, level } = stateOf(job);
  const { summary, lost_ratio } = job.verdict;
  const facts = [
    count(job.world_size, "rank"),
    job.ranks.length < job.world_size && `${job.ranks.length} on this node`,
    !job.running && "ended",
    lost_ratio >= 0.005 && `losing ${percent(lost_ratio)} of its GPU time`,
  ];
  const open = position < JOBS_OPEN && job.verdict.state !== "finished";
  return h(
    "details.card.job",
    { class: level, open: open && "" },
    h(
      "summary.verdict",
      h(
        "div.about",
        status(level, label),
        h("h2", job.job_id),
        h("span.muted", facts.filter(Boolean).join(" · ")),
      ),
      h("p.summary", sentence(summary)),
    ),
    h("div.job-body", rankList(job, redraw), evidence(job)),
    latencies(job),
  );
}

function rankList(job, redraw) {
  const culpritsFirst = [...job.ranks].sort((a, b) => isCulprit(job, b) - isCulprit(job, a));
  const shown = new Set(
    culpritsFirst.slice(0, showingAllRanks.has(job.job_id) ? Infinity : RANKS_SHOWN),
  );
  const longestStep = Math.max(...job.ranks.map((rank) => rank.step?.mean_ms ?? 0));
  const legend = Object.entries(PARTS).map(([part, name]) => h("span", h(`i.${part}`), name));
  const onclick = () => {
    showingAllRanks.add(job.job_id);
    redraw();
  };
  return h(
    "div.ranks",
    h(
      "div.columns",
      h("span", "Where a step goes"),
      h("div.legend", legend),
      h("span.number", "Step"),
      h("span.number", job.running && job.verdict.state !== "hung" ? "Late by" : "State"),
    ),
    job.ranks.filter((rank) => shown.has(rank)).map((rank) => rankRow(job, rank, longestStep)),
    shown.size < job.ranks.length && h("button", { onclick }, `Show all ${job.ranks.length} ranks`),
    job.ranks.length < job.world_size &&
      h("p.muted", "For the ranks on other nodes, run ", h("code", "gpuvitals why"), "."),
  );
}

function rankRow(job, rank, longestStep) {
  const culprit = isCulprit(job, rank);
  const { level } = stateOf(job);
  const place = rank.gpu == null ? `pid ${rank.pid}` : `GPU ${rank.gpu}`;
  const note = standing(job, rank);
  return h(
    "div.rank",
    { class: culprit && "culprit", title: `pid ${rank.pid}, ${count(rank.steps, "step")}` },
    h("span.name", h("b", `Rank ${rank.rank}`), h("span.muted.clip", place)),
    h("div.split", stepBar(rank, longestStep)),
    h("span.number", duration(rank.step?.mean_ms)),
    h("span.number", culprit ? status(level, note) : h("span.muted", note)),
  );
}

/** How late a rank is or, when it is not moving, what it is doing. */
function standing(job, rank) {
  if (rank.process_state !== "running") return rank.process_state;
  if (job.verdict.state === "hung") {
    if (isCulprit(job, rank)) return "stuck";
    // A rank that waits for an asynchronous collective is in no phase of its own.
    return rank.phase === "compute" && job.verdict.ranks.length > 0 ? "waiting" : rank.phase;
  }
  return rank.lateness_seconds == null ? ABSENT : lateness(rank.lateness_seconds * 1000);
}

// Below a millisecond it is noise, and in microseconds it would look like the larger number.
const lateness = (ms) => (ms < 1 ? `${ms.toFixed(1)} ms` : duration(ms));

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

function evidence({ verdict, missing }) {
  const gaps = missing.map(({ ranks, address, reason, remedy }) => {
    const who = `${ranks.length === 1 ? "Rank" : "Ranks"} ${ranges(ranks)}${address ? ` at ${address}` : ""}`;
    return h("li", `${who}: ${reason}. ${sentence(remedy)}`);
  });
  const frames = verdict.stack.map(
    ({ file, line, function: name }) => `${file}:${line} in ${name}`,
  );
  const blocks = [
    verdict.evidence.length > 0 &&
      h(
        "div",
        h("h3", "Evidence"),
        h(
          "ul",
          verdict.evidence.map((line) =>
            h("li", { class: line.endsWith(":") && "lead" }, sentence(line)),
          ),
        ),
      ),
    frames.length > 0 &&
      h("div", h("h3", "Python stack, innermost first"), h("pre.stack", frames.join("\n"))),
    gaps.length > 0 && h("div", h("h3", "Out of sight"), h("ul", gaps)),
  ];
  return blocks.some(Boolean) && h("aside", blocks);
}

function latencies(job) {
  const method = job.ranks.find((rank) => rank.cuda_launch_method)?.cuda_launch_method;
  const quantile = (latency, name) => h("span", `${name} ${duration(latency[`${name}_ms`])}`);
  const tile = ([key, name]) =>
    h(
      "div",
      { title: `${count(job[key]?.samples ?? 0, "sample")} in the window` },
      h("dt", name, key === "cuda_launch" && method && ` (${method})`),
      h("dd.median", h("b", duration(job[key]?.p50_ms)), job[key] && h("span.muted", " p50")),
      h(
        "dd.tail.muted",
        job[key] ? ["p90", "p99"].map((tail) => quantile(job[key], tail)) : "no samples",
      ),
    );
  return h("dl.latencies", Object.entries(LATENCIES).map(tile));
}
