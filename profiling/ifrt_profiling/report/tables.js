// The tiles and the tables of a view. page.js says what a view holds, and what a click does.

const groupings = dimensions.filter(({ role }) => role === "groups");

function times(before, after) {
  if (!before || !after) return before === after ? "" : "–";
  const text = `${(after / before).toFixed(2)}×`;
  return after / before > 1.25 || before / after > 1.25 ? element("strong", {}, text) : text;
}

function showTiles({ figures }, failuresLink) {
  const { requests: size, failed, device, latency } = figures;
  const tiles = {
    Requests: count(size), Failures: Object.assign(failuresLink(count(failed)), { id: "failures" }), "Device time": time(device),
    ...Object.fromEntries(RANKS.map((rank, n) => [`Latency p${rank}`, size ? time(latency[n]) : "–"])),
  };
  $("figures").replaceChildren(...Object.entries(tiles).map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value))));
}

function showComparison({ isCompared, figures, rest, mask, span }) {
  $("comparison").hidden = !isCompared;
  if (!isCompared) return;
  const length = span[1] - span[0];
  const sides = [{ ...figuresOf(rest, mask), length: wholeTime[1] - wholeTime[0] - length }, { ...figures, length }];
  const row = (name, of, text) => {
    const values = sides.map((side) => (side.requests ? of(side) : 0));
    return [name, ...values.map((value, n) => (sides[n].requests ? text(value) : "–")), times(...values)];
  };
  const rows = [
    ["Requests", ...sides.map((side) => count(side.requests)), ""],
    row("Requests a second", (side) => (side.requests * 1e9) / side.length, rate),
    row("Failures", (side) => side.failed / side.requests, (share) => percent(share, 1)),
    ...RANKS.map((rank, n) => row(`Latency p${rank}`, (side) => side.latency[n], time)),
    row("Device time for each request", (side) => side.device / side.requests, time),
  ];
  $("comparison").replaceChildren(table([["", "text"], ["the rest", "figure"], ["this period", "figure"], ["ratio", "figure"]], rows));
}

const eachDevice = (group) => group.device / (group.requests || 1);

function costRows(groups, whole) {
  const columns = [["", "picture"], ["device time", "figure"], ["share", "figure minor"], ["requests", "figure"],
    ["failures", "figure minor"], ["latency p50", "figure minor"], ["latency p99", "figure"]];
  return [columns, groups.map((group) => [
    group, bar([["running", group.device]], groups[0].device), time(group.device), percent(group.device, whole),
    count(group.requests), count(group.failed), time(group.latency[0]), time(group.latency[2]),
  ])];
}

// First come the groups whose requests cost the most beyond what they cost in the rest.
function comparedRows(groups, others) {
  const added = ([group, other]) => group.device - eachDevice(other) * group.requests;
  const pairs = groups.map((group, n) => [group, others[n]]).sort((a, b) => added(b) - added(a));
  const columns = [["requests", "figure minor"], ["in the rest", "figure minor"], ["device time each", "figure"],
    ["in the rest", "figure"], ["ratio", "figure"], ["latency p99", "figure minor"], ["in the rest", "figure minor"]];
  const both = (pair, of) => pair.map((group) => (group.requests ? time(of(group)) : "–"));
  return [columns, pairs.map((pair) => [
    pair[0], ...pair.map((group) => count(group.requests)), ...both(pair, eachDevice),
    times(eachDevice(pair[1]), eachDevice(pair[0])), ...both(pair, (group) => group.latency[2]),
  ])];
}

function showCosts({ range, rest, mask, figures, isCompared }, by, groupLink) {
  const grouping = groupings.find(({ name }) => name === by) ?? groupings.at(-1);
  const { groups, count: present } = groupsOf(grouping, [range], mask);
  const [columns, rows] = isCompared
    ? comparedRows(groups, groupsOf(grouping, rest, mask, groups.map(({ value }) => value)).groups)
    : costRows(groups, figures.device);
  const made = table([[grouping.name, "text"], ...columns],
    rows.map(([{ value }, ...cells]) => [groupLink(grouping.name, grouping.values[value]), ...cells]));
  for (const row of made.tBodies[0].rows) row.onclick = ({ target }) => target.closest("a") || row.querySelector("a").click();
  $("by").value = grouping.name;
  $("costs").replaceChildren(
    made, present > rows.length ? note(`… and ${count(present - rows.length)} more`) : "",
    grouping.isOfUses ? note("An executable's latency is the part of each request's that was spent in it.") : "",
  );
}

// The list is one stop for Tab; the arrow keys move within it.
function showList({ rows, size }, limit, choose) {
  const columns = [["key", "text"], [data.by, "text minor"], ["", "picture"], ["outcome", "figure"],
    ["began", "figure minor"], ["latency", "figure"]];
  const errorOf = (i) => (requests.error[i] < 0 ? [] : [element("div", { className: "error" }, texts[requests.error[i]])]);
  $("slowest").replaceChildren(table(columns, rows.slice(0, limit).map((i) => [
    element("div", {}, Object.assign(action(nameOf(i), () => choose(i)), { value: i }), ...errorOf(i)),
    label(tenantOf(i)), bar(partsOf(i), requests.latency[rows[0]]),
    element("span", { className: isFailure(i) ? "failure" : "" }, outcomeOf(i)),
    clock(requests.start[i], 0).slice(11), time(requests.latency[i]),
  ])));
  const listed = rows.length < size ? `, of which the page lists ${count(rows.length)}` : "";
  $("matches").textContent = `${count(size)} of ${count(all.size)}${listed}`;
}

function markChosen(chosen) {
  const buttons = [...$("slowest").querySelectorAll("button")];
  const own = buttons.find((button) => Number(button.value) === chosen);
  for (const button of buttons) {
    button.tabIndex = button === (own ?? buttons[0]) ? 0 : -1;
    button.closest("tr").classList.toggle("chosen", button === own);
  }
  const [box, row] = [$("slowest"), own?.closest("tr")];
  if (row && (row.offsetTop < box.scrollTop + 30 || row.offsetTop > box.scrollTop + box.clientHeight - 30)) {
    box.scrollTop = row.offsetTop - box.clientHeight / 2;
  }
}
