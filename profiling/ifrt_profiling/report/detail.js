// One request: why it took as long as it did.

const ENDINGS = {
  ok: "Succeeded", failed: "Failed", refused: "Was refused", cancelled: "Was cancelled",
  deadline: "Missed its deadline", unfinished: "Had not ended",
};
const thinned = Object.fromEntries(Object.entries(data.thinned).map(([name, places]) => [name, new Set(places)]));
const withoutDetails = new Set(data.withoutDetails);
const parents = new Map(Object.entries(data.nested).flatMap(([outer, [, rows]]) =>
  chunks(rows, 4).map(([inner]) => [inner, Number(outer)])));
const heading = (text) => element("h3", {}, text);
const fileName = (location) => texts[location].split("/").pop();

// The command for one request, though others have its key or it has none.
function commandFor(name, i) {
  const period = ["--since", "--until"].flatMap((option, n) => [option, clock(requests.start[i] + 1000 * n, 6).replace(" ", "T")]);
  return command(name, [...(requests.key[i] < 0 ? [] : ["--key", texts[requests.key[i]]]), ...period]);
}

const leftOutHere = (name, i) => note("That was left out of this page. ", commandFor(name, i), " has it.");

function chunks(items, size) {
  return Array.from({ length: items.length / size }, (_, n) => items.slice(n * size, (n + 1) * size));
}

function partsTable(i) {
  const whole = requests.latency[i];
  const rows = partsOf(i).filter(([, ns]) => ns).sort((a, b) => b[1] - a[1])
    .map(([cause, ns]) => [cause, bar([[cause, ns]], whole), time(ns), percent(ns, whole)]);
  const columns = [["cause", "text"], ["", "text"], ["time", "figure"], ["share", "figure"]];
  return Object.assign(table(columns, rows), { id: "parts" });
}

function facts(i) {
  const own = runsOf[i];
  const largest = own.reduce((most, run) => Math.max(most, runs.batch[run]), 1);
  const any = (flag) => own.some((run) => runs.flags[run] & flag);
  const name = texts[requests.executable[i]];
  return [
    `${counted(requests.executions[i], "execution")}${name ? `${requests.executions[i] > 1 ? ", the first" : ""} of ${name.slice(0, 100)}` : ""}`,
    largest > 1 && `in batches of up to ${largest}`,
    `its share of the device: ${time(requests.device[i])}`,
    !all.isCounted[requests.index[i]] && "it is in no count or percentile",
    any(FIRST_RUN) && "it had an executable's first run",
    any(ESTIMATED) && "some times are the host's estimates",
  ].filter(Boolean).join(" · ");
}

// A table of other requests, with all that it leaves out as one sum.
function others(id, i, what, linkTo, isThinned) {
  const [total, flat, tenants, wholeNs] = data[id][i] ?? [0, [], [], 0];
  const shown = chunks(flat, 4);
  const rows = shown.map(([other, name, tenant, ns]) => [other < 0 ? texts[name] : linkTo(other, texts[name]), label(tenant), time(ns)]);
  const made = Object.assign(table([["key", "text"], [data.by, "text"], [what, "figure"]], rows), { id });
  if (isThinned) return [made, note("There were many, and these are some of the longest. ", commandFor("explain", i), " adds up all of them.")];
  const restNs = shown.reduce((rest, [, , , ns]) => rest - ns, wholeNs);
  const sums = chunks(tenants, 2).map(([tenant, ns]) => `${label(tenant).slice(0, 60)} ${time(ns)}`);
  const otherNs = chunks(tenants, 2).reduce((rest, [, ns]) => rest - ns, wholeNs);
  return [
    made, total > shown.length ? note(`… and ${count(total - shown.length)} more for ${time(restNs)}`) : "",
    sums.length ? note(`By ${data.by}: ${sums.join(", ")}${otherNs ? `, others ${time(otherNs)}` : ""}`) : "",
  ];
}

const REASONS = { host: "On the host", running: "Running", compile: "Waited for a compile" };

function reasons(i) {
  if (!data.reasons[i]) return [heading("Causes on the host and in its runs"), leftOutHere("explain", i)];
  return partsOf(i).sort((a, b) => b[1] - a[1]).filter(([part]) => data.reasons[i][part]).flatMap(([part]) => [
    heading(REASONS[part]),
    element("div", { id: `reasons-${part}` }, ...data.reasons[i][part].map((text) => element("p", { className: "notice" }, texts[text]))),
  ]);
}

function stream(i, linkTo) {
  if (!(i in data.streams)) return [];
  const isMerged = runsOf[i].some((run) => runs.flags[run] & MERGED);
  const stalls = data.stalls[i] ? others("stalls", i, "stalled it for", linkTo, thinned.stalls.has(i)) : [];
  return [
    heading("Stream"), element("p", { id: "stream" }, texts[data.streams[i]]),
    isMerged ? note("The ledger merged steps that came at a steady pace. The timeline draws those with stripes.") : "",
    ...(stalls.length ? [note("It stalled behind the prefill of:"), ...stalls] : []),
  ];
}

const RIVALS = [
  ["behind", "Waited behind", "held it for", thinned.behind],
  ["shared", "Shared the device with", "ran for", thinned.behind],
  ["beside", "Ran beside, in other processes", "ran for", thinned.beside],
  ["nested", "Requests that it made", "took", new Set()],
];

function rivals(i, linkTo) {
  const idle = element("p", { id: "idle", className: "notice" }, data.idleWait.replace("{}", time(requests.idle[i])));
  return [
    ...(requests.idle[i] ? [heading("Waited for an idle device"), idle] : []),
    ...RIVALS.filter(([id, , , some]) => data[id][i] || (id !== "shared" && some.has(i)))
      .flatMap(([id, title, what, some]) => [heading(title), ...others(id, i, what, linkTo, some.has(i))]),
  ];
}

function compiles(i) {
  const { steps = [], rest: [more, restNs] = [], causes = [] } = data.compiles[i] ?? {};
  if (!steps.length) return [];
  const made = table([["step", "text"], ["time", "figure"]], steps.map(([name, ns]) => [texts[name], time(ns)]));
  return [
    heading("Compiles"), Object.assign(made, { id: "compiles" }),
    more ? note(`… and ${count(more)} more for ${time(restNs)}`) : "", ...causes.map((text) => note(texts[text])),
  ];
}

function deviceTable({ devices }) {
  if (devices.length < 2) return [];
  const span = Math.max(...devices.map(([, late, compute, collective]) => late + compute + collective));
  const columns = [["device", "text"], ["", "picture"], ["compute", "figure"], ["collectives", "figure"]];
  const made = table(columns, devices.map(([name, late, compute, collective, isStraggler]) => [
    isStraggler ? `${name} (straggler)` : name,
    bar([["", late], ["running", compute], ["waiting", collective]], span), time(compute), time(collective),
  ]));
  return [heading("Devices"), element("div", { id: "devices", className: "scroll" }, made)];
}

function opTable(detail, isBatched, opsBy, setOpsBy) {
  const by = element("select", { id: "ops-by", ariaLabel: "Add up ops", onchange: () => setOpsBy(by.value) },
    new Option("by op", "op"), new Option("by scope", "scope"));
  by.value = opsBy;
  const listed = detail[opsBy];
  const columns = [[opsBy, "text"], [opsBy === "op" ? "source" : "", "text source"],
    ["time", "figure"], ["runs", "figure narrow minor"], ["share", "figure narrow minor"]];
  const rows = listed.map(([name, location, runCount, ns]) => [texts[name], fileName(location),
    time(ns), count(runCount), percent(ns, detail.opsNs)]);
  return [
    element("div", { className: "title" }, heading(isBatched ? "Ops of its whole batches" : "Ops"), by),
    ...detail.slow.map(([name, location, ns, usual]) => element("p", { className: "notice" },
      `${texts[name]} ${fileName(location)} took ${time(ns)}, where ${time(usual)} is usual.`)),
    element("div", { id: "ops", className: "scroll" }, table(columns, rows)),
    detail.counts[opsBy] > rows.length ? note(`… and ${count(detail.counts[opsBy] - rows.length)} more`) : "",
  ];
}

function showDetail(i, absence, { linkTo, opsBy, setOpsBy }) {
  if (i === undefined) return $("detail").replaceChildren(note(absence));
  const detail = data.details[i] ?? { counters: [], devices: [], op: [] };
  const pairs = [...optionsOf(i).map((pair) => pair.map(label)), ...detail.counters];
  const namesakes = requests.key[i] < 0 ? 0 : requests.key.filter((key) => key === requests.key[i]).length;
  const noOps = withoutDetails.has(i) ? leftOutHere("report", i)
    : note("No ops: this request ran outside any trace or sample.");
  $("detail").replaceChildren(
    element("h2", {}, nameOf(i)),
    element("p", {}, element("strong", {}, `${ENDINGS[outcomeOf(i)]} after ${time(requests.latency[i])}.`),
      ` It began at ${clock(requests.start[i])} UTC.`),
    requests.error[i] < 0 ? "" : element("p", { className: "error" }, texts[requests.error[i]]),
    requests.process[i] < 0 ? "" : Object.assign(note(`Served by ${texts[requests.process[i]]}`), { id: "worker" }),
    parents.has(i) ? note("Made by ", linkTo(parents.get(i), nameOf(parents.get(i)))) : "",
    note(facts(i), namesakes > 1 ? ` · one of ${count(namesakes)} requests here with this key` : ""),
    element("p", { className: "quiet options" }, pairs.map((pair) => pair.join(" = ")).join(" · ")),
    partsTable(i), ...reasons(i), ...stream(i, linkTo), ...rivals(i, linkTo), ...compiles(i), ...deviceTable(detail),
    ...(detail.op.length ? opTable(detail, runsOf[i].some((run) => runs.batch[run] > 1), opsBy, setOpsBy) : [noOps]),
  );
}
