import { h, render } from "./dom.js";
import { Feed } from "./feed.js";
import { age, count, sharedName } from "./format.js";
import { gpuSection } from "./gpus.js";
import { byUrgency, jobCard, STATES, tenants } from "./jobs.js";
import { status } from "./marks.js";

const root = document.getElementById("app");
const feed = new Feed(drawSoon);
let frame = null;

// A hidden tab gets no animation frames, so it draws nothing but still keeps its title.
function drawSoon() {
  document.title = title();
  frame ??= requestAnimationFrame(() => {
    frame = null;
    root.classList.toggle("stale", Boolean(feed.snapshot) && feed.stale);
    render(root, [
      masthead(),
      banner(),
      h("main", feed.snapshot && content(feed.snapshot)),
      footer(),
    ]);
  });
}

function title() {
  const { jobs = [], hostname, simulated } = feed.snapshot ?? {};
  const worst = STATES[byUrgency(jobs)[0]?.verdict.state];
  const alarm = ["warning", "critical"].includes(worst?.level) && worst.label;
  const lead = feed.snapshot && feed.stale ? "Old data" : alarm;
  return [lead, simulated ? "simulated" : hostname, "gpuvitals"].filter(Boolean).join(" · ");
}

function masthead() {
  const { hostname, simulated, driver, devices = [] } = feed.snapshot ?? {};
  const name = sharedName(devices);
  const facts = [
    devices.length && (name ? `${devices.length} × ${name}` : count(devices.length, "GPU")),
    !simulated && driver?.version && `driver ${driver.version}`,
    !simulated && driver?.cuda_version && `CUDA ${driver.cuda_version}`,
  ];
  return h(
    "header.masthead",
    h("h1", h("img", { src: "static/icon.svg", alt: "", width: 24, height: 24 }), "gpuvitals"),
    hostname && h("span.host", hostname),
    simulated && h("span.badge", "Simulated data"),
    h("span.muted", facts.filter(Boolean).join(" · ")),
    liveness(),
  );
}

function liveness() {
  if (!feed.snapshot) return status("unknown", "Connecting");
  if (feed.stale) return status("critical", "Not live");
  return feed.problem ? status("warning", "Reconnecting") : status("ok", "Live");
}

function banner() {
  if (feed.snapshot ? !feed.stale : !feed.problem) return null;
  return h(
    "p.notice.banner.critical",
    status("critical", feed.snapshot ? `This data is ${age(feed.age)} old.` : "No data yet."),
    feed.problem
      ? `${feed.problem}. This page keeps trying.`
      : "The exporter answers, but has taken no new sample. Its log should say why.",
  );
}

function content(snapshot) {
  const { devices, jobs, failed_stages: failed } = snapshot;
  const drawJob = (job, position) => jobCard(job, position, drawSoon);
  return [
    failed.length > 0 &&
      h(
        "p.notice.warning",
        status("warning", `Missing from this sample: ${failed.join(", ")}.`),
        "The exporter's log says why.",
      ),
    h("div.jobs", byUrgency(jobs).map(drawJob)),
    devices.length > 0 ? gpuSection(feed, tenants(jobs)) : noGpus(snapshot.driver),
    jobs.length === 0 &&
      !failed.includes("jobs") &&
      snapshot.driver.reason_code !== "stale" && // A stalled exporter drops its jobs.
      lesson(
        "No training job is being watched",
        "Start yours through gpuvitals, with no change to its code, to see each rank's step and which rank is slow or stuck.",
        "gpuvitals run -- torchrun --nproc-per-node 8 train.py",
      ),
  ];
}

function noGpus({ status, fault, reason }) {
  const commands =
    "gpuvitals doctor   # what is wrong, and the remedy\ngpuvitals demo     # in place of this exporter: a simulated node and job";
  if (status === "Available") {
    const advice =
      "In a container, ask for GPUs with --gpus all or NVIDIA_VISIBLE_DEVICES=all. On a host, check nvidia-smi -L.";
    return lesson("The driver reports no GPU", advice, commands);
  }
  return lesson(
    fault ? "The NVIDIA driver is not available" : "No GPU readings",
    `Reason: ${reason}.`,
    commands,
  );
}

const lesson = (heading, advice, commands) =>
  h("section.card.empty", h("h2", heading), h("p", advice), h("pre", commands));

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
