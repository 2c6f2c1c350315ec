// A job's card. Its head says what is wrong, what that costs and what to do; the rest folds.

import { accounts, figures, losses } from "./accounts.js";
import { h } from "./dom.js";
import { evidence, stacks } from "./evidence.js";
import { age, count, dotted, owner, percent, sentence } from "./format.js";
import { prose, status } from "./marks.js";
import { isCulprit, rankList } from "./ranks.js";
import { byUrgency, isAlarm, stateOf } from "./states.js";
import { fold } from "./view.js";

/** The name that its owner knows. */
export const jobName = (job) => job.workload?.name || job.job_id;

/** The name, with the id where another of these jobs has the same name. */
export function distinctName(job, jobs) {
  const isShared = jobs.some((other) => other !== job && jobName(other) === jobName(job));
  return isShared ? job.job_id : jobName(job);
}

/** The ranks that hold a GPU. A culprit's `blame` is its job's level. */
export function tenants(jobs) {
  const tenant = (job, rank) => ({
    job,
    name: distinctName(job, jobs),
    uuid: rank.uuid,
    rank: rank.rank,
    pid: rank.pid,
    owner: rank.owner ?? {},
    blame: job.running && isCulprit(job, rank) && stateOf(job).level,
  });
  return jobs.flatMap((job) =>
    job.ranks.filter((rank) => rank.uuid).map((rank) => tenant(job, rank)),
  );
}

/** At most one job is open at first, so that no alarm is pushed off the screen by another's ranks. */
export function jobCards(feed) {
  const jobs = byUrgency(feed.snapshot.jobs);
  const alarms = jobs.filter((job) => isAlarm(stateOf(job)));
  const candidates = alarms.length > 0 ? alarms : jobs.filter((job) => job.running);
  const lone = candidates.length === 1 && candidates[0];
  return h(
    "div.jobs",
    jobs.map((job) => jobCard(job, job === lone, feed)),
  );
}

function jobCard(job, opensByDefault, feed) {
  const { label, level } = stateOf(job);
  const details = fold(`job ${job.job_id}`, opensByDefault);
  const facts = dotted(
    identifiers(job, job.ranks[0]?.owner),
    count(job.world_size, "rank"),
    job.ranks.length < job.world_size && `${job.ranks.length} on this node`,
    !job.running && job.ended_at_unix_ms && `ended ${age(feed.now - job.ended_at_unix_ms)} ago`,
  );
  return h(
    "section.card.job",
    { key: job.job_id, class: job.running ? level : `${level} ended`, onclick: details.keep },
    h(
      "header.verdict",
      h(
        "div.about",
        status(level, feed.stale && job.running ? `Last seen: ${label}` : label),
        h("h2", jobName(job)),
        h("span.muted", facts),
        details.button("Details"),
      ),
      h("p.summary", prose(sentence(job.verdict.summary))),
      answers(job),
    ),
    details.open && jobBody(job),
  );
}

/** Whose it is, and the ids that the scheduler and `gpuvitals why` take. Each is said once. */
export function identifiers(job, holder) {
  const { kind, id, user, account } = job.workload ?? {};
  const who = user || holder?.namespace || owner(holder ?? {});
  const isSaid = !id || job.job_id.includes(id) || id.endsWith(`/${jobName(job)}`);
  const parts = new Set([who, account, !isSaid && `${kind} ${id}`, job.job_id]);
  parts.delete(jobName(job));
  return dotted(...parts);
}

export function answers(job) {
  const { location, advice } = job.verdict;
  const rows = [
    ["Cost", cost(job)],
    ["Where", location && place(location)],
    ["Try", advice && prose(advice)],
  ].filter(([, answer]) => answer);
  const row = ([name, answer]) => h("div", { key: name }, h("dt", name), h("dd", answer));
  return rows.length > 0 && h("dl.answers", rows.map(row));
}

function cost({ running, ranks, world_size, verdict: { lost_ratio } }) {
  if (!running || !(lost_ratio >= 0.005)) return null;
  const gpus = new Set(ranks.map((rank) => rank.uuid).filter(Boolean));
  const lost = (lost_ratio * world_size).toLocaleString("en-US", { maximumFractionDigits: 1 });
  const hasOwnGpus = world_size > 1 && gpus.size === ranks.length;
  return [
    h("b", percent(lost_ratio)),
    " of its time",
    hasOwnGpus && `, or ${lost} of ${count(world_size, "GPU")}`,
  ];
}

const place = ({ file, line, function: name }) =>
  h("code", { title: `${file}:${line}` }, `${name} (${file.split("/").at(-1)}:${line})`);

function jobBody(job) {
  const side = evidence(job);
  const more = fold(`accounts ${job.job_id}`);
  return [
    h("div.job-body", h("div.shares", rankList(job), losses(job)), side && h("aside", side)),
    stacks(job),
    h("div.job-foot", figures(job), more.button("Time and latencies")),
    more.open && accounts(job),
  ];
}
