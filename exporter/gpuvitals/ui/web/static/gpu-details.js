// What a GPU's row opens to: its problems, processes, MIG instances and lesser readings.

import { h } from "./dom.js";
import { ABSENT, age, count, counted, owner, ranges, sentence, size, whole } from "./format.js";
import { definitions, prose, status, table } from "./marks.js";
import { healthLevel } from "./states.js";

export function gpuDetails(gpu, tenants, now) {
  return h(
    "div.more",
    h("div", problems(gpu, now), processes(gpu, tenants), instances(gpu), badLinks(gpu)),
    facts(gpu, now),
  );
}

function problems(gpu, now) {
  const reasons = gpu.health?.reasons ?? [];
  const xids = gpu.xids ?? [];
  const isAbout = (reason, xid) => reason.detail.startsWith(`XID ${xid.code}:`);
  const seen = (xid) =>
    xid?.count > 0 &&
    h("span.muted", ` ${count(xid.count, "time")}, last ${age(now - xid.last_seen_unix_ms)} ago.`);
  const reasonLine = (reason) => {
    const xid = xids.find((xid) => isAbout(reason, xid));
    return h("p", status(healthLevel(reason.state), [prose(reason.detail), seen(xid)]));
  };
  const xidLine = (xid) =>
    h("p", h("b", `XID ${xid.code}`), prose(`: ${sentence(xid.meaning)} ${xid.action}`), seen(xid));
  return [
    reasons.map(reasonLine),
    xids.filter((xid) => !reasons.some((reason) => isAbout(reason, xid))).map(xidLine),
  ];
}

function processes({ processes }, tenants) {
  if (!processes) return h("p.muted", "The list of processes could not be read.");
  if (processes.length === 0) return h("p.muted", "No process uses this GPU.");
  const jobOf = (process) => {
    const tenant = tenants.find(({ job, pid }) => job.running && pid === process.pid);
    return tenant ? `${tenant.name} rank ${tenant.rank}` : process.owner?.workload?.name;
  };
  const row = (process) => [
    process.pid,
    jobOf(process) || ABSENT,
    owner(process.owner ?? {}) || ABSENT,
    size(process.memory_bytes),
    size(process.peak_bytes),
  ];
  const largestFirst = [...processes].sort((a, b) => b.memory_bytes - a.memory_bytes);
  return table(["Process", "Job", "Owner", "Memory", "Peak"], largestFirst.map(row), 2);
}

/** A link with no cable or bridge is down too, so only the GPU's health can call one bad. */
function badLinks({ nvlinks, health }) {
  const blamed = new Map(
    (health?.reasons ?? []).flatMap(({ links = [], state }) => links.map((link) => [link, state])),
  );
  const row = ({ link, up, errors }) => {
    const state = up == null ? ABSENT : up ? "up" : "down";
    const marked = blamed.has(link) ? status(healthLevel(blamed.get(link)), state) : state;
    return [link, marked, counted(errors) || ABSENT];
  };
  const shown = (nvlinks ?? []).filter(({ link, errors }) => blamed.has(link) || counted(errors));
  return shown.length > 0 && table(["NVLink", "State", "Errors"], shown.map(row), 0);
}

function linksUp({ nvlinks }) {
  if (!nvlinks?.length) return null;
  const down = nvlinks.filter(({ up }) => up === false).map(({ link }) => link);
  const up = `${nvlinks.filter(({ up }) => up).length} of ${nvlinks.length} up`;
  return down.length > 0 ? `${up}; down: ${ranges(down)}` : up;
}

function instances({ mig_instances }) {
  const row = (mig) => [
    mig.gpu_instance,
    mig.profile,
    size(mig.nvml_used_bytes),
    size(mig.nvml_total_bytes),
  ];
  return (
    mig_instances?.length > 0 &&
    table(["MIG instance", "Profile", "Used", "Total"], mig_instances.map(row), 2)
  );
}

function facts(gpu, now) {
  const known = (value, describe) => value != null && describe(value);
  const readAgo =
    known(gpu.cuda_sampled_at_unix_ms, (time) => `, read ${age(now - time)} ago`) || "";
  const cuda = {
    Available: `${size(gpu.cuda_free_bytes)} free of ${size(gpu.cuda_total_bytes)}${readAgo}`,
    FeatureDisabled: "Switched off by --cuda.memory.",
  };
  const rows = {
    CUDA: cuda[gpu.cuda_status] ?? prose(sentence(gpu.cuda_reason)),
    "NVML free": known(gpu.nvml_free_bytes, size),
    "SM clock": known(gpu.sm_clock_hertz, (hertz) => `${whole(hertz / 1e6)} MHz`),
    "Clock limited by": gpu.throttle_reasons?.join(", ").replaceAll("_", " "),
    "Tensor cores": known(gpu.tensor_active_pct, (value) => `${whole(value)}% active`),
    NVLinks: linksUp(gpu),
    PCIe: known(gpu.pcie_link_width, (lanes) => `Gen ${whole(gpu.pcie_link_generation)} ×${lanes}`),
    Fan: known(gpu.fan_speed_pct, (value) => `${whole(value)}%`),
    Model: gpu.name,
    "PCI address": gpu.pci_bus_id,
    UUID: gpu.uuid,
  };
  return h("dl.facts", definitions(rows));
}
