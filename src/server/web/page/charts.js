// Live charts of the server's metrics.

import { count, duration, percent } from "./units.js";

const WINDOW_S = 60;
const GAP_S = 5; // Samples further apart are not joined.

// A series turns two samples in a row into one value, which is NaN if nothing was measured.
// Counters fall when the server restarts.
function growth(name, now, before) {
  const change = now.values[name] - before?.values[name];
  return change >= 0 ? change : NaN;
}
const gauge = (name) => (now) => now.values[name] ?? NaN;
const rate = (name) => (now, before) => growth(name, now, before) / (now.time - before?.time);
const ratio = (part, whole) => (now, before) =>
  growth(part, now, before) / growth(whole, now, before);
const mean = (histogram) => ratio(`${histogram}_sum`, `${histogram}_count`);

// `leastTop` is the lowest that the top of the axis goes.
const CHARTS = [
  {
    title: "Output",
    format: count,
    leastTop: 10,
    series: { "tokens a second": rate("generation_tokens_total") },
  },
  {
    title: "Input",
    format: count,
    leastTop: 10,
    series: { "tokens a second": rate("prompt_tokens_total") },
  },
  {
    title: "Time to first token",
    format: duration,
    leastTop: 0.01,
    series: { "mean": mean("time_to_first_token_seconds") },
  },
  {
    title: "Time between tokens",
    format: duration,
    leastTop: 0.01,
    series: { "mean": mean("inter_token_latency_seconds") },
  },
  {
    title: "Requests",
    format: count,
    leastTop: 2,
    series: { "running": gauge("num_requests_running"), "queued": gauge("num_requests_waiting") },
  },
  {
    title: "KV cache",
    format: percent,
    leastTop: 1,
    series: {
      "in use": gauge("kv_cache_usage_perc"),
      "prefix hits": ratio("prefix_cache_hits_total", "prefix_cache_queries_total"),
    },
  },
];

let samples = []; // {time, values}, oldest first; the time is in seconds.

/** The least of 1, 2 or 5 times a power of ten that reaches `value`. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].map((step) => step * power).find((top) => top >= value);
}

/** The series as runs of [x, value] with no gap; x goes from 0 to 100, which is now. */
function runsOf(series) {
  const runs = [[]];
  samples.forEach((sample, i) => {
    const before = sample.time - samples[i - 1]?.time < GAP_S ? samples[i - 1] : undefined;
    const value = series(sample, before);
    const x = 100 * (1 - (samples.at(-1).time - sample.time) / WINDOW_S);
    if (!before || !Number.isFinite(value)) runs.push([]);
    if (Number.isFinite(value)) runs.at(-1).push([x, value]);
  });
  return runs.filter((run) => run.length > 0);
}

/** Adds the elements of one series to `figure`, and returns the function that draws it. */
function addSeries(figure, label, index, format) {
  const svg = figure.querySelector("svg");
  const [area, line, dots] = ["area", "line", "dots"].map((kind) => {
    const path = document.createElementNS(svg.namespaceURI, "path");
    path.classList.add(kind, `series-${index}`);
    return path;
  });
  svg.firstElementChild.after(area, line, dots); // The first series lies on top.

  const [entry, name, latest] = ["div", "dt", "dd"].map((tag) => document.createElement(tag));
  name.textContent = label;
  name.className = `series-${index}`;
  entry.append(name, latest);
  figure.querySelector("dl").append(entry);

  return (runs, top) => {
    const points = (run) => run.map(([x, value]) => `${x},${100 * (1 - value / top)}`).join(" ");
    const lone = runs.filter((run) => run.length === 1);
    dots.setAttribute("d", lone.map((run) => `M${points(run)}h0`).join(""));
    line.setAttribute("d", runs.map((run) => `M${points(run)}`).join(""));
    area.setAttribute("d", runs.map((run) => `M${points(run)}V100H${run[0][0]}z`).join(""));
    latest.textContent = runs.length > 0 ? format(runs.at(-1).at(-1)[1]) : "–";
  };
}

/** Adds a chart to the page, and returns the function that draws it. */
function addChart({ title, format, leastTop, series }) {
  const figure = document.querySelector("#chart").content.firstElementChild.cloneNode(true);
  figure.querySelector("figcaption").textContent = title;
  document.querySelector("#charts").append(figure);
  const drawers = Object.keys(series).map((label, i) => addSeries(figure, label, i, format));
  return () => {
    const runs = Object.values(series).map(runsOf);
    const top = roundUp(Math.max(leastTop, ...runs.flat(2).map(([, value]) => value)));
    figure.querySelector(".axis span").textContent = format(top);
    drawers.forEach((draw, i) => draw(runs[i], top));
  };
}

const charts = CHARTS.map(addChart);
for (const draw of charts) draw();

export function addSample(values) {
  const time = performance.now() / 1000;
  samples = [...samples.filter((sample) => time - sample.time <= WINDOW_S), { time, values }];
  for (const draw of charts) draw();
}
