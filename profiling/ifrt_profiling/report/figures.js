// Counts, costs and percentiles, by the rules of figures.py. They are of the requests that `mask`
// marks within `ranges`, each of which is a first and a last-plus-one index of `all`.

const RANKS = [50, 95, 99];
const MAX_GROUPS = 100;
const MAX_DEVICES = 16;

const rangeOf = ([since, until]) => [countBelow(all.start, since), countBelow(all.start, until)];

// `counts` has how many of the requests have each latency.
function percentilesOf(counts, size) {
  let [rank, seen] = [-1, 0];
  return RANKS.map((percentile) => {
    while (seen < Math.ceil((size * percentile) / 100)) seen += counts[++rank];
    return size ? all.times[rank] : 0;
  });
}

function figuresOf(ranges, mask) {
  const counts = new Int32Array(all.times.length);
  const { device, isCounted, isFailure, latency } = all;
  let [size, failed, deviceNs] = [0, 0, 0];
  for (const [low, high] of ranges) {
    for (let a = low; a < high; a++) {
      const isIn = mask[a] & isCounted[a];
      deviceNs += mask[a] * device[a];
      size += isIn;
      failed += isIn & isFailure[a];
      counts[latency[a]] += isIn;
    }
  }
  return { requests: size, failed, device: deviceNs, latency: percentilesOf(counts, size), counts };
}

// The figures of the costliest values of a dimension, or of those in `wanted`; and how many occur.
function groupsOf({ values, column, isOfUses }, ranges, mask, wanted) {
  const [owner, device, latency] = isOfUses ? [all.useOwner, all.useDevice, all.useLatency] : [null, all.device, all.latency];
  const rows = isOfUses ? ranges.map((range) => range.map((a) => all.firstUse[a])) : ranges;
  const [costs, occurs] = [new Float64Array(values.length), new Uint8Array(values.length)];
  for (const [low, high] of rows) addCosts(low, high, owner, mask, column, device, costs, occurs);
  const present = [...values.keys()].filter((value) => occurs[value]);
  const shown = wanted ?? present.sort((a, b) => costs[b] - costs[a]).slice(0, MAX_GROUPS);
  // Each group has a row of `counts`: one for each latency, then its requests, then its failures.
  const width = all.times.length + 2;
  const [counts, starts] = [new Int32Array(shown.length * width), new Int32Array(values.length).fill(-1)];
  shown.forEach((value, place) => (starts[value] = place * width));
  for (const [low, high] of rows) addLatencies(low, high, owner, mask, column, latency, starts, counts);
  const groups = shown.map((value) => {
    const own = counts.subarray(starts[value], starts[value] + width);
    return { value, device: costs[value], requests: own.at(-2), failed: own.at(-1), latency: percentilesOf(own, own.at(-2)) };
  });
  return { groups, count: present.length };
}

// A loop over a million rows is quickest in a small function of its own.
function addCosts(low, high, owner, mask, column, device, costs, occurs) {
  for (let row = low; row < high; row++) {
    const isIn = mask[owner === null ? row : owner[row]];
    costs[column[row]] += isIn * device[row];
    occurs[column[row]] |= isIn;
  }
}

function addLatencies(low, high, owner, mask, column, latency, starts, counts) {
  const { isCounted, isFailure, times: { length } } = all;
  for (let row = low; row < high; row++) {
    const a = owner === null ? row : owner[row];
    const start = starts[column[row]];
    const isIn = mask[a] & isCounted[a];
    if (start < 0) continue;
    counts[start + latency[row]] += isIn;
    counts[start + length] += isIn;
    counts[start + length + 1] += isIn & isFailure[a];
  }
}

const everyDevice = [...new Set(data.laneSets.flat())].sort();
const deviceNames = everyDevice.slice(0, MAX_DEVICES);
const deviceLanes = data.laneSets.map((names) => names.map((name) => deviceNames.indexOf(name)).filter((lane) => lane >= 0));

// The page has each run of these. For the others, it has when each use began and ended.
const hasRuns = new Uint8Array(all.size);
for (const a of requests.index) hasRuns[a] = 1;
const incomplete = new Set(runs.incomplete);
for (const i of incomplete) hasRuns[requests.index[i]] = 0;

// How much is billed in each of some equal stretches of time, for each set of lanes.
class Billing {
  constructor([from, to], bins) {
    this.from = from;
    this.bins = bins;
    this.scale = bins / (to - from);
    // The time in partly covered bins, and the changes in rate across whole ones.
    this.parts = new Float64Array(deviceLanes.length * (bins + 1));
    this.rates = new Float64Array(deviceLanes.length * (bins + 1));
  }

  add(lanes, start, length, billed) {
    const left = Math.max((start - this.from) * this.scale, 0);
    const right = Math.min((start + length - this.from) * this.scale, this.bins);
    if (right <= left) return;
    const rate = billed / length;
    const row = lanes * (this.bins + 1);
    const first = left | 0;
    const last = right | 0;
    this.parts[row + first] -= rate * (left - first);
    this.parts[row + last] += rate * (right - last);
    this.rates[row + first] += rate;
    this.rates[row + last] -= rate;
  }

  addRuns(mask) {
    for (let run = 0; run < runs.request.length; run++) {
      const a = requests.index[runs.request[run]];
      if (hasRuns[a] & mask[a]) this.add(runs.lanes[run], runs.start[run], runs.length[run], runs.billed[run]);
    }
  }

  addUses(low, high, mask) {
    const { useOwner, useDevice, useLanes, useDelayUs, usePauseUs, start } = all;
    for (let u = low; u < high; u++) {
      const a = useOwner[u];
      if (mask[a] > hasRuns[a]) this.add(useLanes[u], start[a] + 1000 * useDelayUs[u], useDevice[u] + 1000 * usePauseUs[u], useDevice[u]);
    }
  }
}

// For each device, the share of each of `bins` stretches of time that is billed to those in `mask`.
function busyShares([from, to], bins, mask) {
  const billing = new Billing([from, to], bins);
  const [low, high] = rangeOf([from - all.longestReach, to]);
  billing.addRuns(mask);
  billing.addUses(all.firstUse[low], all.firstUse[high], mask);
  const shares = deviceNames.map(() => new Float64Array(bins));
  deviceLanes.forEach((lanes, set) => {
    for (let bin = 0, at = set * (bins + 1), rate = 0; bin < bins; bin++, at++) {
      rate += billing.rates[at];
      for (const lane of lanes) shares[lane][bin] += Math.max(rate + billing.parts[at], 0);
    }
  });
  return shares;
}
