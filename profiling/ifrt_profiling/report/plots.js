// The plots of all requests in the view: four over time, and how their latencies are spread.

const PLOTS_LEFT = 58;
const PANEL_TITLE = 18;
const REQUESTS_IN_BIN = 25;
const LATENCY_COLOURS = ["running", "compile", "waiting"];

// What is drawn now.
let plotted = { span: [0, 1], width: 1, bins: [] };

function binsOf(span, width, mask) {
  const size = howMany(mask.subarray(...rangeOf(span)));
  const number = Math.round(Math.max(Math.min(size / REQUESTS_IN_BIN, width / 5), 12));
  const length = (span[1] - span[0]) / number;
  const shares = busyShares(span, number, mask);
  return Array.from({ length: number }, (_, bin) => {
    const from = span[0] + bin * length;
    const figures = figuresOf([rangeOf([from, bin + 1 < number ? span[0] + (bin + 1) * length : span[1]])], mask);
    const busy = shares.map((lane) => lane[bin]);
    return {
      ...figures, from, length, rate: (figures.requests * 1e9) / length,
      busy: busy.reduce((sum, share) => sum + share, 0) / (busy.length || 1), busiest: Math.max(...busy, 0),
    };
  });
}

// The least of 1, 2, 5, 10 and so on that is no less than `value`.
function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value * 0.999999);
}

function latencyPanel(bins) {
  const seen = bins.filter((bin) => bin.requests).flatMap((bin) => bin.latency.map((ns) => Math.max(ns, 1)));
  const low = seen.length ? 1 / roundedUp(1.05 / Math.min(...seen)) : 1e6;
  const high = Math.max(roundedUp(Math.max(...seen, low)), 4 * low);
  const powers = Array.from({ length: 20 }, (_, power) => 10 ** power).filter((ns) => ns > 2.1 * low && ns < high / 2.1);
  return {
    title: "Latency", height: 124, marks: [low, ...(powers.length < 5 ? powers : []), high], text: time,
    place: (ns) => Math.log(Math.max(ns, 1) / low) / Math.log(high / low),
    lines: RANKS.map((rank, n) => ({ name: `p${rank}`, colour: LATENCY_COLOURS[n], of: (bin) => (bin.requests ? bin.latency[n] : null) })),
  };
}

function areaPanel(bins, title, text, least, lines) {
  const most = Math.max(...lines.flatMap((line) => bins.map(line.of)));
  const high = most <= least * 1.01 ? least : roundedUp(most);
  return { title, height: 54, marks: [high], text, place: (value) => value / high, lines };
}

function panelsOf(bins) {
  const mean = bins.reduce((sum, bin) => sum + bin.busy, 0) / bins.length;
  const wholePercent = (share) => `${Number((100 * share).toPrecision(2))}%`;
  const busiest = deviceNames.length > 1 ? [{ name: "the busiest", colour: "compile", of: (bin) => bin.busiest }] : [];
  return [
    latencyPanel(bins),
    areaPanel(bins, "Requests a second", rate, 1e-6, [{ colour: "nested", isArea: true, of: (bin) => bin.rate }]),
    areaPanel(bins, "Failures", wholePercent, 0.01, [{ colour: "failed", isArea: true, of: (bin) => bin.failed / (bin.requests || 1) }]),
    areaPanel(bins, `${deviceNames.length > 1 ? "Devices" : "Device"} busy: ${percent(mean, 1)}`, wholePercent, 1,
      [{ colour: "running", isArea: true, of: (bin) => bin.busy }, ...busiest]),
  ];
}

function drawPanel({ pen, width }, panel, bins, top) {
  const bottom = top + panel.height;
  const y = (value) => bottom - panel.place(value) * (panel.height - PANEL_TITLE);
  const size = (width - PLOTS_LEFT) / bins.length;
  let x = PLOTS_LEFT;
  for (const { name, colour: own } of [{ name: panel.title, colour: "ink" }, ...panel.lines.filter((line) => line.name)]) {
    Object.assign(pen, { fillStyle: colour(own), textAlign: "left" }).fillText(name, x, top + 14);
    x += pen.measureText(name).width + 12;
  }
  for (const mark of panel.marks) {
    Object.assign(pen, { fillStyle: colour("line") }).fillRect(PLOTS_LEFT, y(mark), width, 1);
    Object.assign(pen, { fillStyle: colour("quiet"), textAlign: "right" }).fillText(panel.text(mark), PLOTS_LEFT - 5, y(mark) + 4, PLOTS_LEFT - 6);
  }
  Object.assign(pen, { fillStyle: colour("line"), textAlign: "left" }).fillRect(PLOTS_LEFT, bottom, width, 1);
  for (const line of panel.lines.toReversed()) {
    Object.assign(pen, { fillStyle: colour(line.colour), strokeStyle: colour(line.colour), lineWidth: 1.5 }).beginPath();
    bins.map(line.of).forEach((value, bin, values) => {
      const left = PLOTS_LEFT + bin * size;
      if (value === null) return;
      if (line.isArea) return value > 1e-9 && pen.fillRect(left, bottom, size + 0.3, Math.min(y(value) - bottom, -1));
      pen[(values[bin - 1] ?? null) === null ? "moveTo" : "lineTo"](left, y(value));
      pen.lineTo(left + size, y(value));
    });
    pen.stroke();
  }
}

// `shaded` is a period to mark, or null.
function drawPlots(span, mask, shaded) {
  const width = $("plots").clientWidth - PLOTS_LEFT;
  const bins = binsOf(span, width, mask);
  const panels = panelsOf(bins);
  const bottom = panels.reduce((sum, panel) => sum + panel.height, 0);
  const canvas = surface($("plots"), bottom + AXIS);
  const x = (ns) => PLOTS_LEFT + (width * (ns - span[0])) / (span[1] - span[0]);
  plotted = { span, width, bins };
  if (shaded) Object.assign(canvas.pen, { fillStyle: colour("chosen") }).fillRect(x(shaded[0]), 0, x(shaded[1]) - x(shaded[0]), bottom);
  drawTicks(canvas, clockTicks(span, width).map(([left, text]) => [PLOTS_LEFT + left, text]), bottom, bottom + 4, bottom + 16);
  panels.reduce((top, panel) => (drawPanel(canvas, panel, bins, top), top + panel.height), 0);
  canvas.pen.setLineDash([4, 3]);
  Object.assign(canvas.pen, { strokeStyle: colour("ink"), lineWidth: 1 }).beginPath();
  for (const at of data.steps.filter((each) => each > span[0] && each < span[1])) {
    canvas.pen.moveTo(x(at), PANEL_TITLE);
    canvas.pen.lineTo(x(at), bottom);
  }
  canvas.pen.stroke();
  $("plots").ariaLabel = `Over time: ${panels.map(({ title }) => title).join(", ")}`;
}

function plottedTime(offsetX) {
  const { span: [from, to], width } = plotted;
  return from + (to - from) * Math.min(Math.max((offsetX - PLOTS_LEFT) / width, 0), 1);
}

function plotTip({ offsetX }) {
  const bin = plotted.bins.findLast(({ from }) => from <= plottedTime(offsetX));
  return bin && [
    `${time(bin.length)} from ${clock(bin.from).slice(11)}`,
    `${counted(bin.requests, "request")}, ${counted(bin.failed, "failure")}`,
    bin.requests && bin.latency.map((ns, n) => `p${RANKS[n]} ${time(ns)}`).join(", "),
    `device busy ${percent(bin.busy, 1)}`,
  ].filter(Boolean).join("\n");
}

function drawSpread({ requests: size, counts, latency }) {
  const canvas = surface($("latency"));
  const { pen, width } = canvas;
  const height = canvas.height - AXIS;
  if (!size) return;
  const powerOf = (ns) => Math.log10(Math.max(ns, 1));
  const low = powerOf(all.times[counts.findIndex(Boolean)]) - 0.1;
  const high = powerOf(all.times[counts.findLastIndex(Boolean)]) + 0.1;
  const place = (ns) => (width * (powerOf(ns) - low)) / (high - low);
  const factors = high - low > 3 ? [1] : high - low > 1 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 7];
  const marks = Array.from({ length: 20 }, (_, power) => factors.map((factor) => factor * 10 ** power)).flat();
  drawTicks(canvas, marks.map((ns) => [place(ns), time(ns)]), 44, height + 4, height + 16);
  const bars = new Array(48).fill(0);
  counts.forEach((number, rank) => number && (bars[Math.floor((bars.length * place(all.times[rank])) / width)] += number));
  pen.fillStyle = colour("running");
  bars.forEach((number, bin) => {
    const tall = number && Math.max((number / Math.max(...bars)) * (height - 48), 2);
    pen.fillRect((bin * width) / bars.length, height - tall, width / bars.length - 1, tall);
  });
  pen.fillStyle = colour("ink");
  // Each label has a line to itself, and the marks start below all three.
  latency.forEach((ns, line) => {
    const text = `p${RANKS[line]} ${time(ns)}`;
    const wide = pen.measureText(text).width;
    pen.fillRect(place(ns), 44, 1, height - 44);
    pen.fillText(text, Math.min(Math.max(place(ns) - wide / 2, 0), width - wide), line * 14 + 11);
  });
}
