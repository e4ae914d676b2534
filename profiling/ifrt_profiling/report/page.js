// The page's state lives in its URL, and all that it shows is drawn from there. The URL has clock
// times and keys, so that it means the same in a report that is made again.

const PAGE_ROWS = 100;
const DEFAULTS = {
  q: "", partly: "", outcome: "", since: "", until: "", compare: "", by: data.by,
  request: "", from: "", to: "", ops: "op", rows: String(PAGE_ROWS), theme: "",
};
const WHOLE_PERIOD = { since: "", until: "", compare: "", from: "", to: "" };
const slowestFirst = [...everyone].sort((a, b) => requests.latency[b] - requests.latency[a]);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

let state = DEFAULTS;
let view = null;
let isTyping = false;

// Gives a function that works again only when its arguments have changed.
function onChange(work) {
  let [last, result] = [null, null];
  return (...args) => {
    if (!last || args.some((each, n) => each !== last[n])) result = work(...(last = args));
    return result;
  };
}

const matching = onChange((q, partly, outcome) => {
  const found = find(q, partly);
  if (!outcome) return found;
  const wanted = data.states.indexOf(outcome);
  const mask = inBoth(found.mask, outcome === "failures" ? all.isFailure : all.state.map((own) => own === wanted));
  return { ...found, mask, where: found.where && [...found.where, `outcome=${outcome}`] };
});

// A view is the requests that began in a period and match a search. `rest` is all other time.
const viewFor = onChange((found, since, until, compare) => {
  const bounds = [parseClock(since) ?? -Infinity, parseClock(until) ?? Infinity];
  const [low, high] = rangeOf(bounds);
  const range = [low, Math.max(low, high)];
  const clipped = [Math.max(bounds[0], wholeTime[0]), Math.min(bounds[1], wholeTime[1])];
  const hasPeriod = bounds.some(Number.isFinite);
  const has = (i) => requests.index[i] >= low && requests.index[i] < high && found.mask[requests.index[i]] === 1;
  return {
    ...found, bounds, range, hasPeriod, has, rest: [[0, low], [range[1], all.size]],
    span: clipped[0] < clipped[1] ? clipped : wholeTime, isCompared: hasPeriod && compare !== "",
    rows: slowestFirst.filter(has), size: howMany(found.mask.subarray(...range)), figures: figuresOf([range], found.mask),
  };
});

const viewOf = ({ q, partly, outcome, since, until, compare }) => viewFor(matching(q, partly, outcome), since, until, compare);

function idOf(i) {
  let twins = 0;
  for (let other = i - 1; requests.start[other] === requests.start[i]; other--) twins += requests.key[other] === requests.key[i];
  return `${clock(requests.start[i], 9)}${twins ? `~${twins}` : ""} ${label(requests.key[i])}`;
}

function withId(id) {
  const start = parseClock(id.slice(0, 29)) ?? NaN;
  for (let i = countBelow(requests.start, start - 1000); requests.start[i] <= start + 1000; i++) {
    if (id.endsWith(label(requests.key[i])) && idOf(i) === id) return i;
  }
}

function chosen() {
  if (state.request) return withId(state.request);
  return data.opening !== null && view.has(data.opening) ? data.opening : view.rows[0];
}

// The timeline can be zoomed without changing the view.
function timelineSpan() {
  const margin = Math.max(wholeTime[1] - wholeTime[0], 1e6);
  const from = Math.max(parseClock(state.from) ?? NaN, wholeTime[0] - margin);
  const to = Math.min(parseClock(state.to) ?? NaN, wholeTime[1] + margin);
  return from < to ? [from, to] : view.span;
}

function address(changes) {
  const entries = Object.entries({ ...state, ...changes });
  return `#${new URLSearchParams(entries.filter(([name, value]) => String(value) !== DEFAULTS[name]))}`;
}

function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", address(changes));
  isTyping = false;
  show();
}

const zoomed = (from, to) => ({ from: clock(from, 9), to: clock(Math.max(to, from + 1e4), 9) });

// The changes that choose a request, and keep it and its neighbours in view.
function around(i) {
  const margin = Math.max(requests.latency[i] / 2, 1e5);
  return { request: idOf(i), ...zoomed(requests.start[i] - margin, endOf(i) + margin) };
}

function choose(changes) {
  go(changes);
  $("detail").scrollTop = 0;
  const { top } = $("detail").getBoundingClientRect();
  if (top < 0 || top > innerHeight - 200) $("detail").scrollIntoView({ block: top < 0 ? "start" : "nearest" });
}

// A new filter leaves the choice alone if it still matches. A key stands for its latest request.
function filter(changes, how) {
  const { rows, has, isKey } = viewOf({ ...state, ...changes });
  const [current, latest] = [chosen(), () => rows.reduce((a, b) => Math.max(a, b))];
  let choice = current !== undefined && has(current) ? { request: idOf(current) } : { request: "", from: "", to: "" };
  if (isKey && rows.length) choice = around(latest());
  go({ ...changes, ...choice, rows: PAGE_ROWS }, how);
}

const periodOf = (since, until) => ({
  since: since > wholeTime[0] ? clock(since, 6) : "", until: until < wholeTime[1] ? clock(until, 6) : "",
  request: "", from: "", to: "", rows: PAGE_ROWS,
});

// A link, which also works in a new tab.
function link(text, changes, follow) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    follow(changes);
  };
  return element("a", { href: address(changes), onclick }, text);
}

function showRemarks() {
  const missing = data.all.leftOut.filter(({ role }) => role === "groups").map(({ name }) => name);
  $("period").textContent = data.remarks.join(" · ");
  $("left-out").textContent = [
    leftOut && `The figures, plots and costs are of all requests. The list and the timeline's bars leave out ${count(leftOut)}` +
      ` (${count(howMany(all.isFailure) - requests.index.filter((a) => all.isFailure[a]).length)} of them failures),` +
      " and have the slowest, the failures, those in their way and the latest.",
    runs.leftOut && `The timeline leaves out ${counted(runs.leftOut, "execution")} of the requests that it has.`,
    missing.length && `There is no room to group by ${missing.join(", ")}.`,
    everyDevice.length > MAX_DEVICES && `Only ${MAX_DEVICES} of ${count(everyDevice.length)} devices are drawn.`,
  ].filter(Boolean).join(" ");
  $("left-out").hidden = !$("left-out").textContent;
}

function showSteps() {
  $("steps").replaceChildren(...data.stepTexts.map((text, n) => {
    const changes = n in data.steps && { ...periodOf(data.steps[n], data.steps[n + 1] ?? Infinity), compare: 1, by: data.stepGroupings[n] };
    const isOfAll = state.q || state.outcome ? "Among all requests: " : "";
    return element("p", { className: "notice" }, isOfAll, text, " ", changes ? link("Compare", changes, go) : "");
  }));
}

function showSearchNote() {
  const isUnlisted = view.size > 0 && !view.rows.length;
  const typed = state.q.trim();
  const asTyped = typed.match(TERMS)?.length === 1 && view.isNothing && [NAMED.test(typed) ? "--where" : "--key", typed];
  const words = view.where ? viewArguments() : asTyped;
  $("search-note").replaceChildren(...[
    view.isInexact && "Nothing is exactly that, so these are the requests that contain it. ",
    view.isPartial && `The page has keys and rare values only for the ${count(everyone.length)} requests that it lists, so it may miss some. `,
    isUnlisted && "None of these is among the requests that the page lists. ",
    ...(words && (isUnlisted || (view.isPartial && view.isNothing)) ? ["Run: ", command("explain", words), " "] : []),
    view.more && action(`Show ${count(view.more)} ${view.size ? "more " : ""}that contain it`, () => {
      filter({ partly: 1 });
      $("search").focus();
    }),
  ].filter(Boolean));
  $("search-note").hidden = !$("search-note").firstChild;
}

// What gives the same view in a terminal, with what the report itself was limited to.
function viewArguments() {
  const bounds = view.bounds.map((own, n) => (Number.isFinite(own) ? Math[n ? "min" : "max"](own, data.bounds[n] ?? own) : data.bounds[n]));
  return [
    ...bounds.flatMap((ns, n) => (ns === null ? [] : [n ? "--until" : "--since", clock(ns, 6).replace(" ", "T")])),
    ...[...data.where, ...(view.where ?? [])].flatMap((condition) => ["--where", condition]),
  ];
}

function showCommand() {
  const by = $("by").value === "tenant" ? [] : ["--by", $("by").value];
  const canDiff = view.isCompared && data.bounds.every((ns) => ns === null);
  const words = canDiff ? ["For the causes, run: ", command("diff", ["--rest", ...viewArguments()])] : ["In a terminal: ", command("report", [...viewArguments(), ...by])];
  $("command").replaceChildren(...(view.where && view.size ? words : []));
}

const showFigures = onChange(() => {
  showTiles(view, (text) => link(text, { outcome: "failures" }, (changes) => {
    filter(changes);
    $("list").scrollIntoView({ block: "nearest" });
  }));
  showComparison(view);
  showSteps();
  showSearchNote();
});

const showGroups = onChange(() => {
  showCosts(view, state.by, (name, value) => link(value, { q: withTerm(state.q, name, value), partly: "" }, filter));
  showCommand();
});

const showRows = onChange((_, limit) => {
  showList(view, limit, (i) => choose(around(i)));
  $("more").hidden = view.rows.length <= limit;
});

const showPlots = onChange(() => {
  drawPlots(view.isCompared ? wholeTime : view.span, view.mask, view.isCompared ? view.span : null);
  drawSpread(view.figures);
});

const rowLimit = () => Math.max(Math.floor(Number(state.rows)) || 0, PAGE_ROWS);

function draw() {
  const theme = ["light", "dark"].includes(state.theme) ? state.theme : prefersDark.matches ? "dark" : "light";
  document.documentElement.dataset.theme = theme;
  showPlots(view, theme, $("plots").clientWidth);
  drawTimeline(timelineSpan(), chosen(), view.mask);
}

function show() {
  const given = new URLSearchParams(location.hash.slice(1));
  state = Object.fromEntries(Object.entries(DEFAULTS).map(([name, usual]) => [name, given.get(name) ?? usual]));
  if (![...$("outcome").options].some(({ value }) => value === state.outcome)) state.outcome = "";
  view = viewOf(state);
  const focused = document.activeElement;
  const section = focused.closest("section, dl");
  if ($("search").value !== state.q) $("search").value = state.q;
  for (const id of ["outcome", "since", "until"]) Object.assign($(id), { value: state[id], ariaInvalid: false });
  Object.assign($("compare"), { checked: view.isCompared, disabled: !view.hasPeriod });
  $("reset").hidden = !view.hasPeriod && timelineSpan() === view.span;
  showFigures(view);
  showGroups(view, state.by);
  showRows(view, rowLimit());
  markChosen(chosen());
  const absence = state.request && view.rows.length ? `This report does not list the request ${state.request}.` : "No requests to show.";
  showDetail(view.rows.length ? chosen() : undefined, absence, {
    linkTo: (i, text) => link(text, around(i), choose),
    opsBy: state.ops === "scope" ? "scope" : "op",
    setOpsBy: (ops) => go({ ops }, { replace: true }),
  });
  // What had the focus may have been drawn anew, or hidden.
  if (!focused.isConnected || focused.hidden) {
    const successor = $(focused.id);
    (successor && !successor.hidden ? successor : section)?.focus({ preventScroll: true });
  }
  draw();
  scrollToLane(chosen());
}

function onTimelineKey(event) {
  const [from, to] = timelineSpan();
  const current = chosen();
  const middle = current === undefined ? (from + to) / 2 : Math.min(Math.max((requests.start[current] + endOf(current)) / 2, from), to);
  const scale = (factor) => {
    const [left, right] = [middle - (middle - from) * factor, middle + (to - middle) * factor];
    const isWhole = right - left >= view.span[1] - view.span[0];
    go(isWhole ? { from: "", to: "" } : zoomed(left, right), { replace: true });
  };
  const step = (by) => {
    let i = (current ?? -1) + by;
    while (i in everyone && !view.has(i)) i += by;
    if (!(i in everyone)) return;
    go(requests.start[i] >= from && endOf(i) <= to ? { request: idOf(i) } : around(i), { replace: true });
  };
  const act = {
    ArrowLeft: () => step(-1), ArrowRight: () => step(1), "+": () => scale(0.5), "=": () => scale(0.5),
    "-": () => scale(2), 0: () => go(WHOLE_PERIOD), Enter: () => $("detail").focus(),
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

// One step of history for a search, however many keys it took. Any other edit begins a new one.
function onSearch() {
  const [shorter, longer] = [state.q, $("search").value].sort((a, b) => a.length - b.length);
  const isOneKey = shorter !== "" && longer.startsWith(shorter) && [...longer.slice(shorter.length)].length === 1;
  filter({ q: $("search").value, partly: "" }, { replace: isTyping && isOneKey });
  isTyping = true;
}

function onTypedTime({ target }) {
  const ns = parseClock(target.value);
  if (ns === undefined && target.value.trim()) target.ariaInvalid = true;
  else go({ [target.id]: ns === undefined ? "" : clock(ns, 6), request: "", from: "", to: "", rows: PAGE_ROWS });
}

$("legend").append(...[...data.causes.filter((_, index) => requests.parts[index].some(Boolean)), "failed"].map((name) =>
  element("span", {}, swatch(name), name === "failed" ? "failure" : name)));
if (runs.flags.some((flags) => flags & MERGED)) $("legend").append(element("span", {}, element("i", { className: "merged" }), "merged steps"));
$("by").append(...groupings.map(({ name }) => new Option(name, name)));
$("by").onchange = () => go({ by: $("by").value });
$("outcome").append(new Option("any outcome", ""), new Option("failures", "failures"),
  ...data.states.map((name) => new Option(name === "failed" ? "failed with another error" : name, name)));
$("outcome").onchange = () => filter({ outcome: $("outcome").value });
$("search").oninput = onSearch;
$("search").onchange = () => (isTyping = false);
$("since").onchange = $("until").onchange = onTypedTime;
$("compare").onchange = () => go({ compare: $("compare").checked ? 1 : "" });
$("reset").onclick = () => go(WHOLE_PERIOD);
$("more").onclick = () => {
  const shown = rowLimit();
  go({ rows: shown + 5 * PAGE_ROWS }, { replace: true });
  $("slowest").querySelectorAll("button")[shown].focus();
};
$("theme").onclick = () => go({ theme: document.documentElement.dataset.theme === "dark" ? "light" : "dark" }, { replace: true });
$("chart").onkeydown = onTimelineKey;
$("slowest").onkeydown = onListKey;
listenToPointer($("plots"), { tip: plotTip, drag: (left, right) => go(periodOf(plottedTime(left), plottedTime(right))) });
for (const id of ["device", "timeline"]) {
  listenToPointer($(id), {
    tip: requestTip,
    drag: (left, right) => go(periodOf(chart.from + left / chart.scale, chart.from + right / chart.scale)),
    click: (event) => requestAt(event) !== undefined && choose({ request: idOf(requestAt(event)) }),
  });
}
prefersDark.onchange = draw;
addEventListener("resize", draw);
addEventListener("popstate", () => {
  const { theme } = state; // it is a setting, and no step of the history
  isTyping = false;
  show();
  if (theme && theme !== state.theme) go({ theme }, { replace: true });
});
if (data.isChosen && !location.hash) history.replaceState(null, "", address(around(data.opening)));
showRemarks();
show();
