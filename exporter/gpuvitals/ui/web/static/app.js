// The page: alarms first, then the jobs, the GPUs, the network and the jobs that have ended.

import { h, render } from "./dom.js";
import { Feed } from "./feed.js";
import { age, count, dotted, sharedName } from "./format.js";
import { gpuSection } from "./gpus.js";
import { distinctName, jobCards, tenants } from "./jobs.js";
import { noGpus, noJobs } from "./lessons.js";
import { prose, status } from "./marks.js";
import { nodeAlarm, nodeHealth, portSection } from "./node.js";
import { endedJobs } from "./reports.js";
import { byUrgency, isAlarm, stateOf } from "./states.js";
import { changes } from "./view.js";

const root = document.getElementById("app");
const liveRegion = document.getElementById("announcement");
const feed = new Feed(drawSoon);
let frame = null;

changes.addEventListener("change", drawSoon);
// Data grows old even while a request to a frozen exporter waits.
setInterval(() => feed.snapshot && feed.stale && drawSoon(), 1000);

// A hidden tab gets no animation frames, so it draws nothing but still keeps its title.
function drawSoon() {
  document.title = title();
  frame ??= requestAnimationFrame(() => {
    frame = null;
    root.classList.toggle("stale", Boolean(feed.snapshot) && feed.stale);
    render(liveRegion, feed.snapshot && announcement(feed.snapshot));
    render(root, [
      masthead(),
      banner(),
      h("main", feed.snapshot && content(feed.snapshot)),
      footer(),
    ]);
  });
}

/** The exporter of `gpuvitals run` ends with its job, which is no alarm. */
function endedWithItsJobs() {
  const { jobs } = feed.snapshot;
  return feed.stale && Boolean(feed.problem) && jobs.length > 0 && !jobs.some((job) => job.running);
}

function title() {
  const { snapshot } = feed;
  const place = snapshot?.simulated ? "simulated" : snapshot?.hostname;
  return dotted(snapshot && headline(snapshot), place, "gpuvitals");
}

function headline(snapshot) {
  const states = byUrgency(snapshot.jobs).map(stateOf);
  if (endedWithItsJobs()) return states[0].label;
  if (feed.stale) return "Old data";
  const alarms = [...states, nodeHealth(snapshot)].filter(isAlarm);
  return (alarms.find(({ level }) => level === "critical") ?? alarms[0])?.label;
}

/** It holds states and no figures, so a screen reader speaks only when something has changed. */
function announcement(snapshot) {
  const { jobs } = snapshot;
  const ofJobs = byUrgency(jobs).map((job) => `${distinctName(job, jobs)}: ${stateOf(job).label}`);
  return `${[feed.stale ? "Not live" : nodeHealth(snapshot).label, ...ofJobs].join(". ")}.`;
}

function masthead() {
  const { hostname, simulated, driver, devices = [] } = feed.snapshot ?? {};
  const name = sharedName(devices);
  const facts = dotted(
    devices.length && (name ? `${devices.length} × ${name}` : count(devices.length, "GPU")),
    !simulated && driver?.version && `driver ${driver.version}`,
    !simulated && driver?.cuda_version && `CUDA ${driver.cuda_version}`,
  );
  return h(
    "header.masthead",
    h("h1", h("img", { src: "static/icon.svg", alt: "", width: 24, height: 24 }), "gpuvitals"),
    hostname && h("span.host", hostname),
    simulated && h("span.badge", "Simulated data"),
    h("span.muted.hardware", facts),
    h("div.standing", nodeStatus(), liveness()),
  );
}

function nodeStatus() {
  if (!feed.snapshot || feed.stale) return null;
  const { level, label } = nodeHealth(feed.snapshot);
  const title = feed.snapshot.node.health.unknown_reason;
  const isTelling = feed.snapshot.devices.length > 0 || isAlarm({ level });
  return isTelling && h("span", { title }, status(level, label));
}

// "Live" has no colour, because it says nothing of health.
function liveness() {
  if (!feed.snapshot) return status("unknown", "Connecting");
  if (feed.stale) return status(endedWithItsJobs() ? "unknown" : "critical", "Not live");
  return feed.problem ? status("warning", "Reconnecting") : h("span.live.muted", "Live");
}

function banner() {
  if (feed.snapshot ? !feed.stale : !feed.problem) return null;
  const notice = (level, heading, text) =>
    h("p.notice.banner", { class: level }, status(level, heading), prose(text));
  if (!feed.snapshot) return notice("critical", "No data yet.", silence());
  if (!endedWithItsJobs()) return notice("critical", `This data is ${age(feed.age)} old.`, silence());
  return notice(
    "unknown",
    `This is the last data, from ${age(feed.age)} ago.`,
    "No job was running any more, and the exporter has gone, as that of `gpuvitals run` does. `gpuvitals report` has the account.",
  );
}

function silence() {
  if (feed.problem) return `${feed.problem}. This page keeps trying.`;
  if (feed.answers) return "The exporter answers, but has taken no new sample. Its log should say why.";
  return "The exporter has fallen silent. This page keeps trying.";
}

function content(snapshot) {
  const { devices, jobs, driver, node, failed_stages: failed } = snapshot;
  // A stalled exporter drops its jobs.
  const hasNoJob = jobs.length === 0 && !failed.includes("jobs") && driver.reason_code !== "stale";
  return [
    failed.length > 0 &&
      h(
        "p.notice.warning",
        status("warning", `Missing from this sample: ${failed.join(", ")}.`),
        "The exporter's log says why.",
      ),
    nodeAlarm(nodeHealth(snapshot)),
    jobCards(feed),
    devices.length > 0 ? gpuSection(feed, tenants(jobs)) : noGpus(driver),
    portSection(node),
    endedJobs(feed),
    hasNoJob && noJobs(),
  ];
}

function footer() {
  return h(
    "footer.muted",
    h(
      "span",
      feed.snapshot?.devices.length > 0 &&
        "Select a GPU for its processes and details. A dash is a value that was not measured.",
    ),
    h("a", { href: "metrics" }, "Metrics"),
    h("a", { href: "json" }, "JSON"),
  );
}
