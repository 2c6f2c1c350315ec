// Where a job's time has gone: losses, activities, the parts of a step, and latencies.

import { h } from "./dom.js";
import { count, duration, percent, rankNames, rate, share, span, words } from "./format.js";
import { table } from "./marks.js";

const CAUSES = new Map([
  ["dataloader", "Waiting for batches"],
  ["gc", "Garbage collection"],
  ["cpu", "Waiting for a CPU"],
  ["allocator", "Allocator retries"],
  ["compile", "Compiling again"],
  ["compute", "Longer compute"],
  ["gpu", "A slow GPU"],
  ["imbalance", "Ranks taking turns at more work"],
  ["stage", "A heavy pipeline stage"],
  ["slowdown", "Slower steps than before"],
  ["network", "Slow communication"],
  ["unknown", "Unexplained"],
]);
const LATENCIES = {
  step: "Step",
  dataloader_wait: "Loader wait",
  all_reduce: "All-reduce",
  collective: "Any collective",
  cuda_launch: "Kernel launch",
};
/** Every job loses a little to several causes, and those are one click down. */
const NOTABLE_LOSS = 0.02;

const capital = (code) => words(code).replace(/^./, (letter) => letter.toUpperCase());

export function losses(job, least = NOTABLE_LOSS) {
  const row = ({ cause, ranks, seconds, ratio }) => [
    [CAUSES.get(cause) ?? capital(cause), ranks.length > 0 && h("span.muted", ` ${rankNames(ranks)}`)],
    span(seconds),
    share(ratio),
  ];
  const rows = (job.losses ?? []).filter(({ ratio }) => ratio >= least).map(row);
  const headings = ["Lost since the start", "Time", "Of training"];
  return rows.length > 0 && h("div.losses", table(headings, rows, 2));
}

/** One that was not measured is left out. */
export function figures(job) {
  const figure = ([name, value, describe, title]) =>
    value != null && h("div", { title }, h("dt", name), h("dd", h("b", describe(value))));
  const all = [
    ["Median step", job.step?.p50_ms, duration],
    ["Goodput", job.goodput_ratio, percent, "Training's share of the job's wall time"],
    ["Tokens a second", job.tokens_per_second, rate],
    ["Samples a second", job.samples_per_second, rate],
    ["Tensor cores active", job.tensor_active_ratio, percent, "The share of time that they worked"],
  ];
  return h("dl.figures", all.map(figure));
}

export function accounts(job) {
  return h("div.accounts", activities(job), stepParts(job), losses(job, 0), latencies(job));
}

const meter = (ratio) => h("span.meter", { "--length": `${ratio * 100}%` });

function activities({ time_seconds }) {
  const spent = Object.entries(time_seconds ?? {}).filter(([, seconds]) => seconds > 0);
  const total = spent.reduce((sum, [, seconds]) => sum + seconds, 0);
  const row = ([name, seconds]) => {
    const ratio = seconds / total;
    return [capital(name), meter(ratio), span(seconds), share(ratio)];
  };
  const headings = ["Time by activity", "", "Time", "Share"];
  return total > 0 && h("div.activities", table(headings, spent.map(row), 2));
}

function stepParts({ step_parts }) {
  const parts = Object.entries(step_parts ?? {}).filter(([, ratio]) => ratio != null);
  const rows = parts.map(([name, ratio]) => [capital(name), meter(ratio), share(ratio)]);
  return rows.length > 0 && h("div.step-parts", table(["Parts of a step", "", "Share"], rows, 1));
}

function latencies(job) {
  const method = job.ranks.find((rank) => rank.cuda_launch_method)?.cuda_launch_method;
  const row = ([key, name]) => [
    h(
      "span",
      { title: count(job[key].samples, "sample") },
      name,
      key === "cuda_launch" && method && ` (${method})`,
    ),
    ...["p50", "p90", "p99"].map((quantile) => duration(job[key][`${quantile}_ms`])),
  ];
  const rows = Object.entries(LATENCIES).filter(([key]) => job[key]);
  const headings = ["Latency", "p50", "p90", "p99"];
  return rows.length > 0 && h("div.latencies", table(headings, rows.map(row), 3));
}
