// How things are written and drawn. Users' text reaches the page only as text nodes, attribute
// values and canvas text.

const AXIS = 20;

const count = new Intl.NumberFormat("en").format;
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, whole) => `${(Math.floor((1000 * part) / (whole || 1) + 0.5) / 10).toFixed(1)}%`;
const rate = (perSecond) => (perSecond >= 99.95 ? count(Math.round(perSecond)) : String(Number(perSecond.toPrecision(3))));
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// Exactly as `duration_text` in text.py.
function time(nanoseconds) {
  const rounded = (amount, unit) => Math.floor((amount + unit / 2) / unit);
  const ns = rounded(nanoseconds, 1);
  const seconds = rounded(ns, 1e9);
  const minutes = rounded(seconds, 60);
  const hours = rounded(minutes, 60);
  if (ns < 1000) return `${ns} ns`;
  if (minutes >= 48 * 60) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  if (seconds >= 3600) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  if (seconds >= 120) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  const lastPlace = Number(`1e${String(ns).length - 3}`);
  const kept = rounded(ns, lastPlace) * lastPlace;
  const power = String(kept).length - 1;
  const thousands = Math.floor(power / 3);
  return `${(kept / 1000 ** thousands).toFixed(2 - (power % 3))} ${["us", "ms", "s"][thousands - 1]}`;
}

// "2026-01-31 12:00:05.120", for nanoseconds from the origin.
function clock(ns, decimals = 3) {
  const seconds = Math.floor(ns / 1e9);
  const whole = new Date((data.originSeconds + seconds) * 1000).toISOString().slice(0, 19).replace("T", " ");
  const fraction = String(Math.floor(ns - seconds * 1e9)).padStart(9, "0").slice(0, decimals);
  return decimals ? `${whole}.${fraction}` : whole;
}

// The inverse, or undefined. A time without a date is on the day that is nearest to the report.
function parseClock(text) {
  const [, date, hours, minutes, seconds = "00", fraction = ""] =
    text.trim().match(/^(?:(\d{4}-\d\d-\d\d)[ T])?(\d\d?):(\d\d)(?::(\d\d)(?:\.(\d{1,9}))?)?(?: ?(?:Z|UTC))?$/i) ?? [];
  const middle = (wholeTime[0] + wholeTime[1]) / 2;
  const epochMs = Date.parse(`${date ?? clock(middle).slice(0, 10)}T${hours?.padStart(2, "0")}:${minutes}:${seconds}Z`);
  if (!hours || Number.isNaN(epochMs)) return undefined;
  const ns = (epochMs / 1000 - data.originSeconds) * 1e9 + Number(fraction.padEnd(9, "0"));
  return date ? ns : ns - Math.round((ns - middle) / 86400e9) * 86400e9;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const note = (...children) => element("p", { className: "quiet" }, ...children);
const action = (text, onclick) => element("button", { type: "button", onclick }, text);

// A command that works as it is shown.
function command(name, words) {
  const forShell = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
  return element("code", {}, [`ifrt ${name}`, data.sources, ...words.map(forShell)].join(" "));
}

function swatch(name, width = "") {
  const made = element("i", {});
  Object.assign(made.style, { width, background: name && `var(--${name})` });
  return made;
}

function bar(parts, whole) {
  return element("span", { className: "bar" }, ...parts.map(([name, size]) => swatch(name, percent(size, whole))));
}

// Each column is a heading and its classes: "text", "picture" or "figure", and maybe "minor".
function table(columns, rows) {
  const line = (tag, cells) =>
    element("tr", {}, ...cells.map((cell, index) => {
      const className = columns[index][1];
      const content = className.includes("text") ? element("div", { className: "lines" }, cell) : cell;
      return element(tag, { className, title: cell.textContent ?? cell }, content);
    }));
  const head = element("thead", {}, line("th", columns.map(([heading]) => heading)));
  return element("table", {}, head, element("tbody", {}, ...rows.map((cells) => line("td", cells))));
}

function surface(canvas, height = canvas.clientHeight) {
  canvas.style.height = `${height}px`;
  const width = canvas.clientWidth;
  const ratio = Math.min(devicePixelRatio, 30000 / height); // a canvas can be only so tall
  Object.assign(canvas, { width: width * ratio, height: height * ratio });
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = "12px system-ui, sans-serif";
  return { pen, width, height };
}

// Draws lines from `top` to `bottom`, and those of their labels that have room.
function drawTicks({ pen, width }, ticks, top, bottom, baseline) {
  let taken = -Infinity;
  for (const [x, text] of ticks) {
    pen.fillStyle = colour("line");
    pen.fillRect(x, top, 1, bottom - top);
    const size = pen.measureText(text).width;
    if (x - size / 2 < Math.max(taken + 8, 0) || x + size / 2 > width) continue;
    pen.fillStyle = colour("quiet");
    pen.fillText(text, x - size / 2, baseline);
    taken = x + size / 2;
  }
}

function clockTicks([from, to], width) {
  const scale = width / (to - from);
  const parts = [3, 4, 5, 6, 7, 8].flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power));
  const seconds = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 86400, 604800];
  const rough = (120 * (to - from)) / width;
  const step = [...parts, ...seconds.map((each) => each * 1e9)].find((each) => each >= rough) ?? rough;
  const decimals = Math.max(Math.ceil(9 - Math.log10(step) - 1e-9), 0);
  const shift = step < 1e9 ? 0 : (data.originSeconds % (step / 1e9)) * 1e9;
  const ticks = [];
  for (let at = Math.ceil((from + shift) / step) * step - shift; at <= to; at += step) {
    const text = clock(Math.round(at), decimals);
    ticks.push([(at - from) * scale, step >= 21600e9 ? text.slice(5, 16) : text.slice(11)]);
  }
  return ticks;
}

function showTip(text, { clientX, clientY }) {
  const tip = Object.assign($("tip"), { hidden: !text, textContent: text });
  tip.style.left = "0";
  tip.style.left = `${Math.max(Math.min(clientX + 12, innerWidth - tip.offsetWidth - 20), 0)}px`;
  tip.style.top = `${Math.min(clientY + 14, innerHeight - tip.offsetHeight)}px`;
}

// `tip` gives the text for a place, and `drag` gets the two ends of a drag.
function listenToPointer(canvas, { tip, drag, click }) {
  let began = null;
  const ends = ({ offsetX }) => [began, Math.min(Math.max(offsetX, 0), canvas.clientWidth)].sort((a, b) => a - b);
  const stop = () => {
    began = null;
    $("band").hidden = true;
  };
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    began = event.offsetX;
  };
  canvas.onpointermove = (event) => {
    showTip(began === null ? tip(event) : "", event);
    if (began === null) return;
    const [[left, right], box] = [ends(event), canvas.closest(".draggable").getBoundingClientRect()];
    Object.assign($("band").style, { left: `${box.left + left}px`, width: `${right - left}px`, top: `${box.top}px`, height: `${box.height}px` });
    $("band").hidden = false;
  };
  canvas.onpointerup = (event) => {
    if (began === null) return;
    const [left, right] = ends(event);
    stop();
    if (right - left > 4) drag(left, right);
    else click?.(event);
  };
  canvas.onpointercancel = stop;
  canvas.onpointerleave = () => ($("tip").hidden = true);
}
