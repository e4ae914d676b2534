// One request: why it took as long as it did.

const ENDINGS = {
  ok: "Succeeded", failed: "Failed", refused: "Was refused", cancelled: "Was cancelled",
  deadline: "Missed its deadline", unfinished: "Had not ended",
};
const STEPS = {
  trace: "tracing", compile: "compiling", load: "loading", "warm-up": "warming up",
  wait: "waiting for the compile of",
};
const unexamined = new Set(data.unexamined);
const withoutDetails = new Set(data.withoutDetails);
const heading = (text) => element("h3", {}, text);
const fileName = (location) => texts[location].split("/").pop();
const leftOutHere = (command) => note("That was left out of this page. ", element("code", {}, command), " has it.");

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
    any(FIRST_RUN) && "it had an executable's first run",
    any(ESTIMATED) && "some times are the host's estimates",
  ].filter(Boolean).join(" · ");
}

const holderName = (key, i) =>
  (key >= 0 ? texts[key] : `work outside any request${i === undefined ? "" : ` (${texts[requests.executable[i]]})`}`);

function holderTable(holders, linkTo, what) {
  const rows = chunks(holders, 4).map(([other, key, tenant, ns]) =>
    [other < 0 ? holderName(key) : linkTo(other, holderName(key, other)), label(tenant), time(ns)]);
  return table([["key", "text"], [data.by, "text"], [what, "figure"]], rows);
}

const REASONS = { host: "On the host", running: "Running", compile: "Waited for a compile" };

function reasons(i) {
  if (!data.reasons[i]) return [heading("Causes on the host and in its runs"), leftOutHere("ifrt explain FILE --key KEY")];
  return partsOf(i).sort((a, b) => b[1] - a[1]).filter(([part]) => data.reasons[i][part]).flatMap(([part]) => [
    heading(REASONS[part]),
    element("div", { id: `reasons-${part}` }, ...data.reasons[i][part].map((text) => element("p", { className: "notice" }, texts[text]))),
  ]);
}

function stream(i, linkTo) {
  if (!data.streams[i]) return [];
  const [times, stalls] = data.streams[i];
  const made = Object.assign(holderTable(stalls, linkTo, "stalled it for"), { id: "stalls" });
  return [
    heading("Stream"), element("p", { id: "stream" }, texts[times]),
    ...(stalls.length ? [note("It stalled behind the prefill of:"), made] : []),
  ];
}

const RIVALS = [
  ["behind", "Waited behind", "held it for"],
  ["shared", "Shared the device with", "ran for"],
  ["beside", "Ran beside, in other processes", "ran for"],
];

function rivals(i, linkTo) {
  if (unexamined.has(i)) return [heading("Waited behind"), leftOutHere("ifrt explain FILE --key KEY")];
  return RIVALS.filter(([id]) => data[id][i]).flatMap(([id, title, what]) => {
    const [total, holders, tenants] = data[id][i];
    const shown = holders.length / 4;
    const sums = chunks(tenants, 2).map(([tenant, ns]) => `${label(tenant).slice(0, 60)} ${time(ns)}`);
    return [
      heading(title),
      Object.assign(holderTable(holders, linkTo, what), { id }),
      total > shown ? note(`… and ${count(total - shown)} more`) : "",
      sums.length ? note(`By ${data.by}: ${sums.join(", ")}`) : "",
    ];
  });
}

function compiles(i) {
  const all = data.compiles[i] ?? [];
  const own = all.filter(([kind]) => kind !== "wait");
  const rows = (own.length ? own : all).slice(0, 8)
    .map(([kind, name, , ns]) => [`${STEPS[kind]} ${texts[name] || "its program"}`, time(ns)]);
  const causes = new Set(all.filter((step) => texts[step[4]])
    .map(([, name, , , cause]) => `${texts[name]} was compiled because ${texts[cause]}.`));
  const made = table([["step", "text"], ["time", "figure"]], rows);
  return rows.length ? [heading("Compiles"), made, ...[...causes].slice(0, 8).map((text) => note(text))] : [];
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
  const columns = [[opsBy, "text"], [opsBy === "op" ? "source" : "", "text"], ["", "picture"],
    ["runs", "figure minor"], ["time", "figure"], ["share", "figure minor"]];
  const rows = listed.map(([name, location, times, ns]) => [texts[name], fileName(location),
    bar([["running", ns]], listed[0][3]), count(times), time(ns), percent(ns, detail.opsNs)]);
  return [
    element("div", { className: "title" }, heading(isBatched ? "Ops of its whole batches" : "Ops"), by),
    ...detail.slow.map(([name, location, ns, usual]) => element("p", { className: "notice" },
      `${texts[name]} ${fileName(location)} took ${time(ns)}, where ${time(usual)} is usual.`)),
    element("div", { id: "ops", className: "scroll" }, table(columns, rows)),
    opsBy === "op" && detail.opCount > rows.length ? note(`… and ${count(detail.opCount - rows.length)} more`) : "",
  ];
}

function showDetail(i, { linkTo, opsBy, setOpsBy }) {
  if (i === undefined) return $("detail").replaceChildren(note("No requests to show."));
  const detail = data.details[i] ?? { counters: [], devices: [], op: [] };
  const pairs = [...optionsOf(i).map((pair) => pair.map(label)), ...detail.counters];
  const namesakes = requests.key[i] < 0 ? 0 : requests.key.filter((key) => key === requests.key[i]).length;
  const noOps = withoutDetails.has(i) ? leftOutHere("ifrt report FILE --key KEY")
    : note("No ops: this request ran outside any trace or sample.");
  $("detail").replaceChildren(
    element("h2", {}, label(requests.key[i])),
    element("p", {}, element("strong", {}, `${ENDINGS[outcomeOf(i)]} after ${time(requests.latency[i])}.`),
      ` It began at ${clock(requests.start[i])} UTC.`),
    requests.error[i] < 0 ? "" : element("p", { className: "error" }, texts[requests.error[i]]),
    note(facts(i), namesakes > 1 ? ` · one of ${count(namesakes)} requests here with this key` : ""),
    element("p", { className: "quiet options" }, pairs.map((pair) => pair.join(" = ")).join(" · ")),
    partsTable(i), ...reasons(i), ...stream(i, linkTo), ...rivals(i, linkTo), ...compiles(i), ...deviceTable(detail),
    ...(detail.op.length ? opTable(detail, runsOf[i].some((run) => runs.batch[run] > 1), opsBy, setOpsBy) : [noOps]),
  );
}
