// Reads the page's data. `all` has a few numbers for every request, by its index `a`. `requests`
// has everything about the listed ones, by their place `i`. Times are nanoseconds from the origin.

const $ = (id) => document.getElementById(id);

function fromBase64(text) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(text);
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  return bytes;
}

async function inflated(bytes) {
  const { writable, readable } = new DecompressionStream("deflate");
  const writer = writable.getWriter();
  writer.write(bytes);
  writer.close();
  return new Uint8Array(await new Response(readable).arrayBuffer());
}

// The lowest byte of each number comes first, then the next, and so on.
function numbersOf(bytes, length, width) {
  const numbers = new (width <= 3 ? Int32Array : Float64Array)(length);
  if (width) numbers.set(bytes.subarray(0, length));
  for (let plane = 1, scale = 256; plane < width; plane++, scale *= 256) {
    for (let at = 0, from = plane * length; at < length; at++) numbers[at] += bytes[from + at] * scale;
  }
  return numbers;
}

const embedded = JSON.parse($("data").textContent);
const isPacked = typeof embedded === "string";
const data = isPacked ? JSON.parse(new TextDecoder().decode(await inflated(fromBase64(embedded)))) : embedded;
const columns = {};
{
  let rest = fromBase64($("columns").textContent);
  for (const [name, length, width, packedSize] of data.all.columns) {
    const size = isPacked ? packedSize : length * width;
    columns[name] = numbersOf(isPacked ? await inflated(rest.subarray(0, size)) : rest, length, width);
    rest = rest.subarray(size);
  }
}

// A latency is a rank among `times`. A use is all that one request did with one executable.
// `longestReach` is the most by which any run ended after its request had begun.
function readAll() {
  const { gapUs, latency, state, isCounted, uses, useDevice, useLess, useDelayUs, usePauseUs } = columns;
  const [size, times, ok] = [gapUs.length, data.all.times, data.states.indexOf("ok")];
  const [start, device] = [new Float64Array(size), new Float64Array(size)];
  const [firstUse, useOwner, useLatency] = [size + 1, useDevice.length, useDevice.length].map((length) => new Int32Array(length));
  const isFailure = new Uint8Array(size);
  let [end, longestReach] = [1, 0];
  for (let a = 0, u = 0, now = 0; a < size; a++) {
    start[a] = now += 1000 * gapUs[a];
    end = Math.max(end, now + times[latency[a]]);
    isFailure[a] = state[a] === ok ? 0 : isCounted[a];
    for (firstUse[a + 1] = u + uses[a]; u < firstUse[a + 1]; u++) {
      device[a] += useDevice[u];
      useOwner[u] = a;
      useLatency[u] = latency[a] - useLess[u];
      longestReach = Math.max(longestReach, 1000 * (useDelayUs[u] + usePauseUs[u]) + useDevice[u]);
    }
  }
  return { ...columns, size, start, end, device, isFailure, firstUse, useOwner, useLatency, times, longestReach };
}

const all = readAll();
const { requests, runs, texts } = data;
const everyone = requests.start.map((_, i) => i);
const leftOut = all.size - everyone.length;
const [LAUNCHED, FAILED, ESTIMATED, FIRST_RUN, MERGED] = [1, 2, 4, 8, 16];

const label = (text) => (text < 0 ? "(none)" : texts[text]);
const outcomeOf = (i) => data.states[all.state[requests.index[i]]];
const isFailure = (i) => !["ok", "unfinished"].includes(outcomeOf(i));
const endOf = (i) => requests.start[i] + requests.latency[i];
const partsOf = (i) => data.causes.map((cause, index) => [cause, requests.parts[index][i]]);
const nameOf = (i) => (requests.key[i] >= 0 ? texts[requests.key[i]] : `${texts[requests.executable[i]] || "A request"} (no key)`);

const runsOf = everyone.map(() => []);
runs.request.forEach((i, run) => runsOf[i].push(run));

const wholeTime = [all.start[0] ?? 0, runs.start.reduce((end, start, run) => Math.max(end, start + runs.length[run]),
  everyone.reduce((end, i) => Math.max(end, endOf(i)), all.end)) + 1];

function optionsOf(i) {
  const [from, to] = requests.optionStarts.slice(i, i + 2);
  return requests.optionNames.slice(from, to).map((name, n) => [name, requests.optionValues[from + n]]);
}

const tenantOf = (i) => optionsOf(i).find(([name]) => texts[name] === data.by)?.[1] ?? -1;

// What all requests can be searched by. Those with the role "groups" can also be grouped by.
const dimensions = data.all.dimensions.map((each) => ({ ...each, column: columns[`${each.role} ${each.name}`] }));
if (![...dimensions, ...data.all.leftOut].some(({ name, role }) => name === "executable" && role === "groups")) {
  dimensions.push({ name: "executable", role: "groups", values: data.all.executables, none: -1, column: all.useExecutable, isOfUses: true });
}

// How many of some ascending numbers are less than `limit`.
function countBelow(ascending, limit) {
  let [low, high] = [0, ascending.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (ascending[middle] < limit) low = middle + 1;
    else high = middle;
  }
  return low;
}
