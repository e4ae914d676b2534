// The timeline: a lane for each device, and below them each listed request on a lane that is free.

const DEVICE_PITCH = 22;
const MAX_LANES = 2000;
const everything = new Uint8Array(all.size).fill(1);

// What is drawn now.
let chart = { from: 0, to: 0, scale: 1, pitch: 1, lanes: [], laneOf: [], busy: null };

function layOut([from, to]) {
  const lanes = [];
  const ends = [];
  const laneOf = new Int16Array(everyone.length).fill(-1);
  let crowded = 0;
  for (const i of everyone) {
    if (requests.start[i] > to || endOf(i) < from) continue;
    let lane = 0;
    while (lane < ends.length && ends[lane] > requests.start[i]) lane++;
    if (lane >= MAX_LANES) { crowded++; continue; }
    ends[lane] = endOf(i);
    (lanes[lane] ??= []).push(i);
    laneOf[i] = lane;
  }
  $("crowded").textContent = crowded ? `${count(crowded)} more overlap here and are not drawn.` : "";
  const pitch = Math.max(Math.min(Math.floor($("lanes").clientHeight / (lanes.length || 1)), 22), 6);
  chart = { ...chart, from, to, lanes, laneOf, pitch, busy: null };
}

function stripes(pen) {
  const tile = Object.assign(document.createElement("canvas"), { width: 4, height: 1 });
  Object.assign(tile.getContext("2d"), { fillStyle: colour("running") }).fillRect(0, 0, 3, 1);
  return pen.createPattern(tile, "repeat");
}

// Gives a function that fills a stretch of time on a lane, unless that pixel is filled already.
function painter(pen, width, top, pitch) {
  const styles = Object.fromEntries([...data.causes, "failed", "outline", "merged"].map((name) =>
    [name, { fill: name === "merged" ? stripes(pen) : colour(name), reached: [] }]));
  return (name, lane, start, end, faint) => {
    const x = Math.max((start - chart.from) * chart.scale, -2);
    const size = Math.min((end - chart.from) * chart.scale, width + 2) - x;
    const { fill, reached } = styles[name];
    const place = 2 * lane + (faint ? 1 : 0);
    if (size <= 0 || (size < 1 && reached[place] === Math.floor(x))) return;
    reached[place] = Math.floor(x);
    const box = [x, top + lane * pitch + 1, Math.max(size - 0.5, 1), pitch - 2];
    pen.globalAlpha = faint ? 0.3 : 1;
    if (name === "outline") Object.assign(pen, { strokeStyle: colour("ink"), lineWidth: 2 }).strokeRect(...box);
    else Object.assign(pen, { fillStyle: fill }).fillRect(...box);
  };
}

// Each column of pixels is filled as high as the device was busy, so that a mostly idle one looks it.
function drawDevices({ pen, width }, chosen, mask) {
  const sharesOf = (some) => busyShares([chart.from, chart.to], Math.max(Math.round(width), 1), some);
  if (chart.busy?.width !== width) chart.busy = { width, ofAll: sharesOf(everything) };
  if (chart.busy.mask !== mask) Object.assign(chart.busy, { mask, ofMatches: mask.includes(0) ? sharesOf(mask) : chart.busy.ofAll });
  pen.fillStyle = colour("running");
  for (const [lanes, alpha] of [[chart.busy.ofAll, 0.3], [chart.busy.ofMatches, 1]]) {
    pen.globalAlpha = alpha;
    lanes.forEach((shares, lane) => shares.forEach((share, x) => {
      if (share > 1e-6) pen.fillRect(x, AXIS + (lane + 1) * DEVICE_PITCH - 1, 1, -Math.max(Math.min(share, 1) * (DEVICE_PITCH - 2), 1));
    }));
  }
  const paint = painter(pen, width, AXIS, DEVICE_PITCH);
  for (const run of runsOf[chosen]?.filter((each) => runs.flags[each] & LAUNCHED) ?? []) {
    for (const lane of deviceLanes[runs.lanes[run]]) paint("outline", lane, runs.start[run], runs.start[run] + runs.length[run]);
  }
  deviceNames.forEach((name, lane) => {
    const top = AXIS + lane * DEVICE_PITCH;
    Object.assign(pen, { globalAlpha: 0.85, fillStyle: colour("card") }).fillRect(0, top + 4, pen.measureText(name).width + 8, 14);
    Object.assign(pen, { globalAlpha: 1, fillStyle: colour("ink") }).fillText(name, 4, top + 15);
  });
}

function drawRequest(paint, i, lane, faint) {
  const [first, last] = [requests.start[i], endOf(i)];
  const show = (name, start, end) => paint(name, lane, Math.max(start, first), Math.min(end, last), faint);
  show(incomplete.has(i) ? "unrecorded" : "host", first, last);
  if (data.nested[i]) for (const [inner] of chunks(data.nested[i][1], 4)) if (inner >= 0) show("nested", requests.start[inner], endOf(inner));
  for (const run of runsOf[i]) show("waiting", runs.start[run] - runs.queue[run], runs.start[run]);
  for (const [start, length] of data.wire[i] ?? []) show("wire", start, start + length);
  for (const [start, length] of data.compiles[i]?.spans ?? []) show("compile", start, start + length);
  for (const run of runsOf[i]) show(runs.flags[run] & MERGED ? "merged" : "running", runs.start[run], runs.start[run] + runs.length[run]);
  if (isFailure(i)) paint("failed", lane, last - Math.max(6 / chart.scale, (last - first) / 5), last, faint);
}

// What does not match the search is faint, but stays: it may be what a match waited for.
function drawTimeline(span, chosen, mask) {
  if (span[0] !== chart.from || span[1] !== chart.to) layOut(span);
  const lanes = surface($("timeline"), Math.max(chart.lanes.length * chart.pitch, $("lanes").clientHeight));
  $("device").style.width = `${lanes.width}px`;
  const devices = surface($("device"), AXIS + Math.max(deviceNames.length, 1) * DEVICE_PITCH + 6);
  chart.scale = lanes.width / Math.max(chart.to - chart.from, 1);
  const ticks = clockTicks(span, lanes.width);
  drawTicks(devices, ticks, AXIS - 4, devices.height, 12);
  drawTicks(lanes, ticks.map(([x]) => [x, ""]), 0, lanes.height, 0);
  drawDevices(devices, chosen, mask);

  const paint = painter(lanes.pen, lanes.width, 0, chart.pitch);
  chart.lanes.forEach((members, lane) => {
    const filled = [-1, -1]; // the last pixel that a match has filled, and one that is none
    for (const i of members) {
      const faint = 1 - mask[requests.index[i]];
      const pixel = Math.floor((endOf(i) - chart.from) * chart.scale);
      if (pixel > filled[faint] || all.isFailure[requests.index[i]]) drawRequest(paint, i, lane, faint);
      filled[faint] = pixel;
    }
  });
  if (chart.laneOf[chosen] >= 0) paint("outline", chart.laneOf[chosen], requests.start[chosen], endOf(chosen) + 1);
}

function scrollToLane(i) {
  const [box, top] = [$("lanes"), chart.laneOf[i] * chart.pitch];
  if (!(top >= 0)) return;
  if (top < box.scrollTop || top + chart.pitch > box.scrollTop + box.clientHeight) box.scrollTop = top - box.clientHeight / 2;
}

// The request under the pointer: the nearest on its lane, and of several the shortest.
function requestAt({ target, offsetX, offsetY }) {
  const at = chart.from + offsetX / chart.scale;
  let best = { distance: 4 / chart.scale, length: Infinity };
  const consider = (i, start, length) => {
    const distance = Math.max(start - at, at - start - length, 0);
    if (distance < best.distance || (distance === best.distance && length < best.length)) best = { i, distance, length };
  };
  if (target === $("timeline")) {
    for (const i of chart.lanes[Math.floor(offsetY / chart.pitch)] ?? []) consider(i, requests.start[i], requests.latency[i]);
  } else if (offsetY >= AXIS) {
    const lane = Math.floor((offsetY - AXIS) / DEVICE_PITCH);
    runs.request.forEach((i, run) => {
      if (runs.flags[run] & LAUNCHED && deviceLanes[runs.lanes[run]].includes(lane)) consider(i, runs.start[run], runs.length[run]);
    });
  }
  return best.i;
}

function requestTip(event) {
  const i = requestAt(event);
  if (i === undefined) return "";
  const parts = partsOf(i).filter(([, ns]) => ns).map(([cause, ns]) => `${cause} ${time(ns)}`);
  return [
    nameOf(i).slice(0, 100),
    tenantOf(i) >= 0 && `${data.by} ${label(tenantOf(i)).slice(0, 100)}`,
    `${outcomeOf(i)} after ${time(requests.latency[i])}, from ${clock(requests.start[i]).slice(11)}`,
    parts.join(", "),
  ].filter(Boolean).join("\n");
}
