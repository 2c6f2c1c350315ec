// One row for each GPU. Columns share their scales, so the odd one out stands out.

import { chart, timeAxis } from "./chart.js";
import { h } from "./dom.js";
import { ABSENT, age, count, dotted, gib, gpuName, owner, ranges } from "./format.js";
import { rankNames, sharedName, size, whole, words } from "./format.js";
import { gpuDetails } from "./gpu-details.js";
import { prose, status } from "./marks.js";
import { HEALTH } from "./states.js";
import { fold } from "./view.js";

const READINGS = [
  {
    name: "Memory",
    key: "nvml_used_bytes",
    describe: size,
    range: (gpu) => [0, gpu.nvml_total_bytes],
    value: (gpu) => [
      h("b", gib(gpu.nvml_used_bytes)),
      h("span.muted", ` / ${gib(gpu.nvml_total_bytes)} GiB`),
    ],
    note: (gpu) =>
      `CUDA free ${gpu.cuda_status === "FeatureDisabled" ? "off" : size(gpu.cuda_free_bytes)}`,
  },
  {
    name: "Utilisation",
    key: "gpu_utilization_pct",
    describe: (value) => `${whole(value)}%`,
    range: () => [0, 100],
    note: (gpu) => gpu.mig_enabled && "MIG",
  },
  {
    name: "Power",
    key: "power_watts",
    describe: (value) => `${whole(value)} W`,
    range: (gpu) => [0, gpu.power_limit_watts],
    note: (gpu) => gpu.power_limit_watts != null && `of ${whole(gpu.power_limit_watts)}`,
  },
  {
    name: "Temperature",
    key: "temperature_celsius",
    describe: (value) => `${whole(value)} °C`,
    range: () => [20, 100],
  },
];

export function gpuSection(feed, tenants) {
  const axis = timeAxis(feed);
  const headings = [
    `GPUs, over the last ${age(axis.span)}`,
    "Memory used",
    ...READINGS.slice(1).map(({ name }) => name),
    "Health",
  ];
  return h(
    "section.card.gpus",
    h(
      "div.columns",
      headings.map((heading) => h("span", heading)),
    ),
    feed.snapshot.devices.map((gpu) =>
      gpuRow(
        gpu,
        feed,
        axis,
        tenants.filter(({ uuid }) => uuid === gpu.uuid),
      ),
    ),
  );
}

function gpuRow(gpu, feed, axis, tenants) {
  const id = gpu.uuid ?? gpu.pci_bus_id ?? gpu.index;
  const details = fold(`gpu ${id}`);
  const blame = tenants.find((tenant) => tenant.blame)?.blame;
  const isDown = gpu.nvml_status !== "Available";
  const level = gpu.health?.state === "failed" ? "critical" : blame;
  return h(
    "div.gpu",
    { key: id, class: [blame && "culprit", level && `marked ${level}`].filter(Boolean).join(" ") },
    h(
      "div.row",
      { onclick: details.toggle },
      identity(gpu, feed, tenants, details.open),
      READINGS.map((reading) => readingCell(gpu, reading, feed.points, axis)),
      health(gpu),
      isDown && h("p.outage", prose(`No readings: ${gpu.nvml_reason}.`)),
    ),
    details.open && gpuDetails(gpu, tenants, feed.now),
  );
}

function identity(gpu, feed, tenants, isOpen) {
  // Another GPU may have taken the index of one that is down.
  const address = gpu.nvml_fault && gpu.pci_bus_id;
  const name = !sharedName(feed.snapshot.devices) && gpuName(gpu);
  // The row takes the button's click.
  const button = { "aria-label": `GPU ${gpu.index}`, "aria-expanded": String(isOpen) };
  return h(
    "div.identity",
    h("button.index", button, gpu.index),
    h("span.owners", ownersOf(gpu, feed, tenants)),
    h("span.muted", dotted(address, name, use(gpu, tenants, feed.snapshot.jobs.length > 1))),
  );
}

function ownersOf(gpu, feed, tenants) {
  const named = (owners) => [...new Set(owners.map(owner))].filter(Boolean).join("\n");
  if (named(gpu.owners)) return named(gpu.owners);
  if (gpu.nvml_status === "Available") {
    return gpu.processes?.length === 0 ? "No owner" : "Owner unknown";
  }
  const last = named([...(feed.lastOwners.get(gpu.uuid) ?? []), ...tenants.map((t) => t.owner)]);
  return last ? `Last used by ${last}` : "Owner unknown";
}

function use({ processes }, tenants, needsJob) {
  const running = tenants.filter(({ job }) => job.running);
  const ofJob = (job) => {
    const own = running.filter((tenant) => tenant.job === job);
    const blamed = own.filter((tenant) => tenant.blame).map((tenant) => tenant.rank);
    const ranks = rankNames(own.map((tenant) => tenant.rank));
    const culprit = own.length === 1 ? ", the culprit" : `, to blame: ${ranges(blamed)}`;
    return `${needsJob ? `${own[0].name} ` : ""}${ranks}${blamed.length ? culprit : ""}`;
  };
  if (running.length > 0) return [...new Set(running.map(({ job }) => job))].map(ofJob).join("; ");
  return processes && count(processes.length, "process", "processes");
}

function readingCell(gpu, { name, key, describe, range, value, note }, points, axis) {
  const samples = points.map(({ time, devices }) => [time, devices.get(gpu.uuid)?.[key]]);
  const [low, limit] = range(gpu);
  const high = limit ?? Math.max(1, ...samples.map(([, reading]) => reading ?? 0));
  const current = gpu[key] == null ? h("b", ABSENT) : (value?.(gpu) ?? h("b", describe(gpu[key])));
  return h(
    "div.reading",
    { class: name.toLowerCase() },
    h("span.label", name),
    h("span.value", h("span", current), h("small.muted", note?.(gpu) || null)),
    chart({
      id: `${gpu.uuid} ${gpu.index} ${key}`,
      label: `${name} of GPU ${gpu.index}`,
      range: [low, high],
      samples,
      axis,
      describe,
    }),
  );
}

function health(gpu) {
  // A fault with no judgement of health, such as a stalled sampler, need not be the GPU's.
  const unjudged = gpu.nvml_fault ? ["critical", "No data"] : ["unknown", "Unknown"];
  const [level, label] = HEALTH[gpu.health?.state] ?? unjudged;
  const [first, ...others] = gpu.health?.reasons ?? [];
  const links = first?.links?.length > 0 ? `, link ${ranges(first.links)}` : "";
  const why = first && words(first.code) + links + (others.length ? ` +${others.length}` : "");
  return h(
    "div.health",
    status(level, label),
    why && h("small.muted", { title: first.detail }, why),
  );
}
