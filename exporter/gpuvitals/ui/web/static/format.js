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

/** A length of time, to about two figures. */
export const span = orAbsent((seconds) => {
  if (seconds < 120) return duration(seconds * 1000);
  return seconds < 7200 ? `${short(seconds / 60)} min` : `${short(seconds / 3600)} h`;
});

/** A share that is small but not zero does not read as none. */
export const share = orAbsent((ratio) => (ratio > 0 && ratio < 0.005 ? "<1%" : percent(ratio)));

export const rate = orAbsent((value) =>
  value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 }),
);

export const moment = (ms) =>
  new Date(ms).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

/** Joins those that have a value. */
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

/** A code such as thermal_slowdown, as words. */
export const words = (code) => code.replaceAll("_", " ");

/** Errors by kind, without the kinds that have none. */
export const counted = (errors) =>
  Object.entries(errors ?? {})
    .filter(([, number]) => number > 0)
    .map(([kind, number]) => `${whole(number)} ${kind}`)
    .join(", ");

export const count = (number, noun, plural = `${noun}s`) =>
  `${whole(number)} ${number === 1 ? noun : plural}`;

/** With a capital, a full stop, and no line break between a number and its unit. */
export function sentence(text) {
  const rest = text.slice(1).replace(/(\d) (ms|s)\b/g, "$1\u00a0$2");
  // A name such as mlx5_0 keeps its spelling.
  const first = /^[a-z]+[\d_]/.test(text) ? text.charAt(0) : text.charAt(0).toUpperCase();
  return first + rest + (/[.:]$/.test(text) ? "" : ".");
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

/** "ranks 0–2, 5". `total` says how many there are where only some are listed. */
export function rankNames(numbers, total = numbers.length) {
  const rest = total > numbers.length ? ` and ${whole(total - numbers.length)} more` : "";
  return `${total === 1 ? "rank" : "ranks"} ${ranges(numbers)}${rest}`;
}
