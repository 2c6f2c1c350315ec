// Values as people read them. One that was not measured is a dash, never a zero.

export const ABSENT = "–";

const orAbsent = (format) => (value) => (value == null ? ABSENT : format(value));

export const whole = orAbsent((value) => Math.round(value).toLocaleString("en-US"));
export const gib = orAbsent((bytes) => (bytes / 2 ** 30).toFixed(1));
export const size = orAbsent((bytes) =>
  bytes < 2 ** 30 ? `${whole(bytes / 2 ** 20)} MiB` : `${gib(bytes)} GiB`,
);
export const percent = orAbsent((ratio) => `${Math.round(ratio * 100)}%`);

const short = (value) => (value < 9.95 ? value.toFixed(1) : whole(value));

export const duration = orAbsent((ms) => {
  if (ms === 0) return "0 ms";
  if (ms < 0.9995) return `${short(ms * 1000)} µs`;
  return ms < 999.5 ? `${short(ms)} ms` : `${short(ms / 1000)} s`;
});

export function age(ms) {
  const seconds = Math.max(0, Math.round(ms / 1000));
  if (seconds < 120) return `${seconds} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

/** With a capital, a full stop, and no line break between a number and its unit. */
export function sentence(text) {
  const rest = text.slice(1).replace(/(\d) (ms|s)\b/g, "$1\u00a0$2");
  return text.charAt(0).toUpperCase() + rest + (/[.:]$/.test(text) ? "" : ".");
}

export const gpuName = (gpu) => gpu.name?.replace(/^NVIDIA /, "") || "Unknown GPU";

/** The name that all the GPUs have, if there is one. */
export const sharedName = (gpus) => new Set(gpus.map(gpuName)).size === 1 && gpuName(gpus[0]);

export function owner({ namespace, pod, container, slurm_job_id, user }) {
  if (pod) return `${namespace}/${pod}`;
  const parts = [slurm_job_id && `slurm ${slurm_job_id}`, container && `container ${container}`];
  return [...parts, user].filter(Boolean).join(", ");
}

/** [0, 1, 2, 5] is "0–2, 5". */
export function ranges(numbers) {
  const runs = [];
  for (const number of [...numbers].sort((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs.map(([from, to]) => (from === to ? from : `${from}–${to}`)).join(", ");
}
