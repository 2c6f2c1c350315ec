// The jobs that have ended, from the exporter's lasting reports.

import { accounts, figures } from "./accounts.js";
import { h } from "./dom.js";
import { evidence, stacks } from "./evidence.js";
import { get } from "./feed.js";
import { count, dotted, moment, sentence, span } from "./format.js";
import { answers, identifiers, jobName } from "./jobs.js";
import { prose, status, table } from "./marks.js";
import { stateOf } from "./states.js";
import { fold, redraw } from "./view.js";

const LIMIT = 50;
const JOBS_SHOWN = 5;
const REFRESH_MS = 30_000;

/** By path, as {version, askedAt, body, problem}. */
const fetched = new Map();

/** The last answer at `path`. It is asked for again when `version` changes, and now and then. */
function cached(path, version) {
  const entry = fetched.get(path) ?? {};
  fetched.set(path, entry);
  if (entry.version !== version || Date.now() - entry.askedAt > REFRESH_MS) {
    Object.assign(entry, { version, askedAt: Date.now() });
    get(path)
      .then((body) => Object.assign(entry, { body, problem: "" }))
      .catch((error) => Object.assign(entry, { problem: error.message }))
      .then(redraw);
  }
  return entry;
}

export function endedJobs({ snapshot, stale }) {
  const current = snapshot.jobs.map((job) => job.job_id);
  const { body, problem } = cached(`reports?limit=${LIMIT}`, JSON.stringify([current, stale]));
  const { jobs = [], skipped = [] } = body ?? {};
  const ended = jobs.filter((job) => !job.running && !current.includes(job.job_id));
  const notes = [
    problem && !stale && `The reports could not be read. ${problem}.`,
    skipped.length > 0 && "Some reports could not be read: `gpuvitals jobs` names them.",
    jobs.length === LIMIT && "For older jobs, run `gpuvitals jobs`.",
  ].filter(Boolean);
  if (ended.length === 0 && notes.length === 0) return null;
  const all = fold("ended");
  return h(
    "section.card.listing.reports.ended",
    h(
      "header.about",
      h("h2", "Ended jobs"),
      h("span.muted", "the latest first"),
      ended.length > JOBS_SHOWN && all.button(`Show all ${ended.length}`, "Show fewer"),
    ),
    h("div", ended.slice(0, all.open ? Infinity : JOBS_SHOWN).map(endedJob)),
    notes.map((note) => h("p.muted", prose(note))),
  );
}

function endedJob(job) {
  const { label, level } = stateOf(job);
  const key = `${job.job_id} ${job.uid}`;
  const details = fold(`report ${key}`);
  const { started_at_unix_ms: start, ended_at_unix_ms: end, updated_at_unix_ms: updated } = job;
  const facts = dotted(
    identifiers(job, job.owner),
    job.world_size && count(job.world_size, "rank"),
    start && `ran ${span(((end ?? updated) - start) / 1000)}`,
    end ? `ended ${moment(end)}` : `last seen ${moment(updated)}`,
  );
  return h(
    "article.report",
    { key, class: level },
    h(
      "div.about",
      status(level, label),
      h("h3", jobName(job)),
      h("span.muted", facts),
      details.button("Report"),
    ),
    h("p", prose(sentence(job.verdict.summary))),
    details.open && report(job),
  );
}

function report({ job_id, updated_at_unix_ms }) {
  const { body, problem } = cached(`reports/${encodeURIComponent(job_id)}`, updated_at_unix_ms);
  if (!body) return h("p.muted", problem ? `The report could not be read. ${problem}.` : "Loading…");
  return [
    answers(body),
    h("aside", evidence(body)),
    stacks(body),
    timeline(body),
    figures(body),
    accounts(body),
  ];
}

function timeline({ timeline: periods, timeline_omitted: omitted, started_at_unix_ms: start }) {
  const row = (period) => [
    status(stateOf(period).level, stateOf(period).label),
    prose(sentence(period.verdict.summary)),
    span(Math.max(0, period.from_unix_ms - start) / 1000),
    period.until_unix_ms > period.from_unix_ms &&
      span((period.until_unix_ms - period.from_unix_ms) / 1000),
  ];
  return h(
    "div.timeline",
    table(["Timeline", "", "After", "For"], periods.map(row), 2),
    omitted > 0 && h("p.muted", `Left out of the middle: ${count(omitted, "period")}.`),
  );
}
