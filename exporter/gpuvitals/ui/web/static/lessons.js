// What the page says in place of GPUs or jobs that are not there.

import { h } from "./dom.js";
import { prose } from "./marks.js";

export function noGpus({ status, fault, reason }) {
  const steps = [
    ["To learn what is wrong, and the remedy:", "doctor"],
    // The default port is most likely this exporter's.
    ["To see a simulated node and job, on port 9478:", "demo --web.listen-address 127.0.0.1:9478"],
  ];
  if (status === "Available") {
    const advice =
      "In a container, ask for GPUs with `--gpus all` or `NVIDIA_VISIBLE_DEVICES=all`. On a host, check `nvidia-smi -L`.";
    return lesson("The driver reports no GPU", advice, steps);
  }
  const heading = fault ? "The NVIDIA driver is not available" : "No GPU readings";
  return lesson(heading, `Reason: ${reason}.`, steps);
}

export const noJobs = () =>
  lesson(
    "No training job is being watched",
    "Watching one shows each rank's step, and which rank is slow or stuck.",
    [["Start yours like this, with no change to its code:", "run -- torchrun --nproc-per-node 8 train.py"]],
  );

function lesson(heading, advice, steps) {
  // `scripts/start` installs into the clone, and so puts no `gpuvitals` on the path.
  const step = ([purpose, words]) =>
    h(
      "div.step",
      h("p", purpose),
      h("span.muted", "Installed"),
      h("pre", `gpuvitals ${words}`),
      h("span.muted", "In a clone"),
      h("pre", `scripts/start ${words}`),
    );
  return h("section.card.empty", h("h2", heading), h("p", prose(advice)), steps.map(step));
}
