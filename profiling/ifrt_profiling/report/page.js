// The page's state lives in its URL, and all that it shows is drawn from there.

const PAGE_ROWS = 100;
const DEFAULTS = { q: "", partly: "", outcome: "", by: data.by, request: "", from: "", to: "", ops: "op" };
const slowestFirst = (rows) => [...rows].sort((a, b) => requests.latency[b] - requests.latency[a]);
const opening = data.opening ?? undefined;

let state = DEFAULTS;
let listed = { key: null };
let rowLimit = PAGE_ROWS;

const chosen = () => (/^\d+$/.test(state.request) ? everyone[state.request] : undefined) ?? opening;
const span = () => (state.from !== "" && Number(state.to) > Number(state.from) ? [Number(state.from), Number(state.to)] : wholeTime);

function address(changes) {
  const entries = Object.entries({ ...state, ...changes });
  return `#${new URLSearchParams(entries.filter(([name, value]) => String(value) !== DEFAULTS[name]))}`;
}

function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", address(changes));
  show();
}

// The changes that choose a request, and keep it and its neighbours in view.
function around(i) {
  const margin = Math.max(requests.latency[i] / 2, 1e5);
  return { request: i, from: Math.floor(requests.start[i] - margin), to: Math.ceil(endOf(i) + margin) };
}

function choose(changes) {
  go(changes);
  $("detail").scrollTop = 0;
  const { top } = $("detail").getBoundingClientRect();
  if (top < 0 || top > innerHeight - 200) $("detail").scrollIntoView({ block: top < 0 ? "start" : "nearest" });
}

function matching({ q, partly, outcome }) {
  const key = JSON.stringify([q, partly, outcome]);
  if (listed.key === key) return listed;
  const { found, byKey, partial } = find(q, partly);
  const fits = (i) => !outcome || (outcome === "failures" ? isFailure(i) : outcomeOf(i) === outcome);
  const rows = slowestFirst(found.filter(fits));
  rowLimit = PAGE_ROWS;
  return (listed = { key, rows, members: new Set(rows), byKey, partial });
}

// A new filter leaves the choice alone if it still matches. A key stands for its latest request.
function filter(changes, how) {
  const { rows, members, byKey } = matching({ ...state, ...changes });
  const best = byKey ? rows.reduce((a, b) => Math.max(a, b), -1) : rows[0];
  const moves = rows.length && (byKey || !members.has(chosen()));
  go({ ...changes, ...(moves ? around(best) : {}) }, how);
}

// A link, which also works in a new tab.
function link(text, changes, follow) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    follow(changes);
  };
  return element("a", { href: address(changes), onclick }, text);
}

function showFigures() {
  const { requests: all, failed, device_ns: device, latency_ns: [p50, , p99] } = data.overall;
  const failures = link(count(failed), { outcome: "failures", q: "", partly: "" }, (changes) => {
    filter(changes);
    $("list").scrollIntoView({ block: "nearest" });
  });
  const figures = {
    "All requests": count(all), Failed: Object.assign(failures, { id: "failures" }),
    "Device time": time(device), "Latency p50": time(p50), "Latency p99": time(p99),
  };
  $("figures").replaceChildren(...Object.entries(figures).map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value))));
}

function showCosts() {
  const { name, groups, count: all } = data.groupings.find((each) => each.name === state.by) ?? data.groupings[0];
  const columns = [[name, "text"], ["", "picture"], ["device time", "figure"], ["share", "figure minor"],
    ["requests", "figure"], ["failed", "figure"], ["latency p50", "figure minor"], ["latency p99", "figure"]];
  const rows = groups.map(({ value, device_ns: ns, requests: number, failed, latency_ns: [p50, , p99] }) => [
    value, bar([["running", ns]], groups[0].device_ns), time(ns), percent(ns, data.overall.device_ns),
    count(number), count(failed), time(p50), time(p99),
  ]);
  $("by").value = name;
  $("costs").replaceChildren(table(columns, rows), all > rows.length ? note(`… and ${count(all - rows.length)} more`) : "");
}

// The list is one stop for Tab; the arrow keys move within it.
function showList() {
  const { rows, partial } = listed;
  const shown = rows.slice(0, rowLimit);
  const columns = [["key", "text"], [data.by, "text minor"], ["", "picture"], ["outcome", "figure"],
    ["began", "figure minor"], ["latency", "figure"]];
  const made = table(columns, shown.map((i) => [
    Object.assign(action(label(requests.key[i]), () => choose(around(i))), { value: i }),
    label(tenantOf(i)), bar(partsOf(i), requests.latency[rows[0]]),
    element("span", { className: isFailure(i) ? "error" : "" }, outcomeOf(i)),
    clock(requests.start[i], 0).slice(11), time(requests.latency[i]),
  ]));
  $("slowest").replaceChildren(made);
  $("matches").textContent = `${count(rows.length)} of ${count(everyone.length)}`;
  $("more").replaceChildren(
    rows.length > shown.length ? action("Show more", () => { rowLimit += 5 * PAGE_ROWS; showList(); markChosen(); }) : "",
    partial ? action(`Show ${count(partial)} more that contain it`, () => filter({ partly: 1 })) : "",
  );
}

function markChosen() {
  const buttons = [...$("slowest").querySelectorAll("button")];
  const own = buttons.find((button) => Number(button.value) === chosen());
  for (const button of buttons) {
    button.tabIndex = button === (own ?? buttons[0]) ? 0 : -1;
    button.closest("tr").classList.toggle("chosen", button === own);
  }
  const [box, row] = [$("slowest"), own?.closest("tr")];
  if (row && (row.offsetTop < box.scrollTop + 30 || row.offsetTop > box.scrollTop + box.clientHeight - 30)) {
    box.scrollTop = row.offsetTop - box.clientHeight / 2;
  }
}

function drawLatency() {
  const canvas = surface($("latency"));
  const { pen, width } = canvas;
  const height = canvas.height - AXIS;
  const { powers: [low, high], counts } = data.latencies;
  if (!data.overall.requests) return;
  const place = (ns) => (width * (Math.log10(Math.max(ns, 1)) - low)) / (high - low);
  const factors = high - low > 3 ? [1] : high - low > 1 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 7];
  const marks = Array.from({ length: 20 }, (_, power) => factors.map((factor) => factor * 10 ** power)).flat();
  drawTicks(canvas, marks.map((ns) => [place(ns), time(ns)]), 44, height + 4, height + 16);
  pen.fillStyle = colour("running");
  counts.forEach((number, bin) => {
    const size = number && Math.max((number / Math.max(...counts)) * (height - 48), 2);
    pen.fillRect((bin * width) / counts.length, height - size, width / counts.length - 1, size);
  });
  pen.fillStyle = colour("ink");
  // Each label has a line to itself, and the marks start below all three.
  data.overall.latency_ns.forEach((ns, line) => {
    const text = `p${[50, 95, 99][line]} ${time(ns)}`;
    const size = pen.measureText(text).width;
    pen.fillRect(place(ns), 44, 1, height - 44);
    pen.fillText(text, Math.min(Math.max(place(ns) - size / 2, 0), width - size), line * 14 + 11);
  });
}

const redrawTimeline = () => drawTimeline(span(), chosen(), (i) => listed.members.has(i));

function redraw() {
  redrawTimeline();
  drawLatency();
}

let drawn = {};

function show() {
  const given = new URLSearchParams(location.hash.slice(1));
  state = Object.fromEntries(Object.entries(DEFAULTS).map(([name, usual]) => [name, given.get(name) ?? usual]));
  if (![...$("outcome").options].some(({ value }) => value === state.outcome)) state.outcome = "";
  matching(state);
  if ($("search").value !== state.q) $("search").value = state.q;
  $("outcome").value = state.outcome;
  $("reset").hidden = span() === wholeTime;
  if (drawn.list !== listed.key) showList();
  if (drawn.by !== state.by) showCosts();
  drawn = { list: listed.key, by: state.by };
  markChosen();
  const hadFocus = $("detail").contains(document.activeElement) && document.activeElement.id;
  showDetail(listed.rows.length ? chosen() : undefined, {
    linkTo: (i, text) => link(text, around(i), choose),
    opsBy: state.ops === "scope" ? "scope" : "op",
    setOpsBy: (ops) => go({ ops }, { replace: true }),
  });
  if (hadFocus !== false) ($(hadFocus) ?? $("detail")).focus({ preventScroll: true });
  redrawTimeline();
  scrollToLane(chosen());
}

function zoom(from, to, how) {
  go({ from: Math.floor(from), to: Math.ceil(Math.max(to, from + 1e4)) }, how);
}

function onTimelineKey(event) {
  const [from, to] = span();
  const middle = Math.min(Math.max(requests.start[chosen()] + requests.latency[chosen()] / 2, from), to);
  const scale = (factor) => zoom(middle - (middle - from) * factor, middle + (to - middle) * factor, { replace: true });
  const step = (by) => {
    let i = chosen() + by;
    while (i in everyone && !listed.members.has(i)) i += by;
    if (!(i in everyone)) return;
    go(requests.start[i] >= from && endOf(i) <= to ? { request: i } : around(i), { replace: true });
  };
  const act = {
    ArrowLeft: () => step(-1), ArrowRight: () => step(1), "+": () => scale(0.5), "=": () => scale(0.5),
    "-": () => scale(2), 0: () => go({ from: "", to: "" }), Enter: () => $("detail").focus(),
  }[event.key];
  if (!act || !everyone.length || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  act();
}

function onListKey(event) {
  const row = event.target.closest("tr");
  const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  const button = next.querySelector("button");
  button.focus();
  go(around(Number(button.value)), { replace: true });
}

function showRemarks() {
  const { requests: missing, failures, runs: missingRuns } = data.leftOut;
  $("period").textContent = data.remarks.join(" · ");
  $("left-out").textContent = [
    missing && `The figures and costs are of all requests. The list, search and timeline leave out ${count(missing)}` +
      ` (${count(failures)} of them failures), and have the slowest, the failures, those in their way and the latest.` +
      " For any other, run: ifrt explain FILE --key KEY.",
    missingRuns && `The timeline leaves out ${counted(missingRuns, "execution")} of the requests that it has.`,
  ].filter(Boolean).join(" ");
  $("left-out").hidden = !$("left-out").textContent;
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(prefersDark.matches);
prefersDark.onchange = () => { setTheme(prefersDark.matches); redraw(); };
$("theme").onclick = () => { setTheme(document.documentElement.dataset.theme !== "dark"); redraw(); };
$("legend").append(...["host", "waiting", "compile", "running", "failed"].map((name) =>
  element("span", {}, swatch(name), name === "failed" ? "failed, refused or late" : name)));
$("by").append(...data.groupings.map(({ name }) => new Option(name, name)));
$("by").onchange = () => go({ by: $("by").value });
$("outcome").append(new Option("any outcome", ""), new Option("all failures", "failures"), ...data.states.map((name) => new Option(name)));
$("outcome").onchange = () => filter({ outcome: $("outcome").value });
// One step of history for a search, however many keys it took.
$("search").oninput = () => filter({ q: $("search").value, partly: "" }, { replace: state.q !== "" && $("search").value !== "" });
$("reset").onclick = () => go({ from: "", to: "" });
$("chart").onkeydown = onTimelineKey;
$("slowest").onkeydown = onListKey;
for (const id of ["device", "timeline"]) {
  listenToPointer($(id), { choose: (request) => choose({ request }), zoom, redraw: redrawTimeline });
}
addEventListener("resize", redraw);
addEventListener("popstate", show);
if (data.isChosen && !location.hash) history.replaceState(null, "", address(around(opening)));
showRemarks();
showFigures();
show();
drawLatency();
