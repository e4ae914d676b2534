// Finds requests, among all of them. A result's `mask` has a 1 for each that matches.

const QUOTED = String.raw`"(?:\\.|[^"\\])*"`;
const NAMED = new RegExp(`^(${QUOTED}|[^=]+?)\\s*=\\s*(.*)$`, "s");
const TERMS = new RegExp(`(?:${QUOTED}|\\s*=\\s*|[^\\s])+`, "gs");
const isQuoted = (text) => new RegExp(`^${QUOTED}$`, "s").test(text);
const quoted = (text) => (/[\s"=]/.test(text) && !isQuoted(text) ? JSON.stringify(text) : text);

function unquoted(text) {
  try {
    return text[0] === '"' ? String(JSON.parse(text)) : text;
  } catch {
    return text;
  }
}

const loosely = (text) => unquoted(text).trim().toLowerCase();

// What the page has no room for, for all requests, can still be searched among the listed ones.
function listedFields() {
  const fields = new Map();
  const known = new Set(dimensions.map(({ name, role }) => `${role} ${name}`));
  const add = (role, name, i, text) => {
    const id = `${role} ${name}`;
    if (text < 0 || known.has(id)) return;
    if (!fields.has(id)) fields.set(id, { name, role, values: [], none: -1, owners: [] });
    fields.get(id).values.push(texts[text]);
    fields.get(id).owners.push(requests.index[i]);
  };
  for (const i of everyone) {
    add("keys", "profiling_key", i, requests.key[i]);
    add("errors", "error", i, requests.error[i]);
    for (let at = requests.optionStarts[i]; at < requests.optionStarts[i + 1]; at++) {
      add("groups", texts[requests.optionNames[at]], i, requests.optionValues[at]);
    }
  }
  return [...fields.values()];
}

const fields = [...dimensions, ...listedFields()].map((field) => ({ ...field, loose: field.values.map(loosely) }));
const isPartial = (field) => leftOut > 0 && field.owners !== undefined;

// The requests with a value that `fits`, in any of `some` fields; or null if there is none.
function marked(some, fits) {
  let found = null;
  for (const field of some) {
    const { column, owners, isOfUses } = field;
    const hits = new Uint8Array(field.values.length);
    for (let at = 0; at < hits.length; at++) hits[at] = fits(field, at);
    const first = hits.indexOf(1);
    if (first < 0) continue;
    const isOne = !found && first === hits.lastIndexOf(1) && field.role !== "errors";
    const mask = found?.mask ?? new Uint8Array(all.size);
    if (owners) owners.forEach((a, at) => (mask[a] |= hits[at]));
    else if (isOfUses) for (let u = 0; u < column.length; u++) mask[all.useOwner[u]] |= hits[column[u]];
    else for (let a = 0; a < column.length; a++) mask[a] |= hits[column[a]];
    found = {
      mask, isPartial: found?.isPartial || isPartial(field), isKey: field.role === "keys",
      where: isOne ? [`${field.name}=${field.values[first]}`] : null,
    };
  }
  return found;
}

function exactly(term) {
  const [, typedName, value] = term.match(NAMED) ?? [];
  const name = typedName && unquoted(typedName);
  const named = fields.filter((field) => field.name === name);
  const keys = fields.filter(({ role }) => role === "keys");
  const others = fields.filter(({ role }) => role === "groups");
  if (name === "outcome" && value === "failures") return { mask: all.isFailure, where: ["outcome=failures"] };
  const sameAs = (wanted, isNamed) => {
    const [plain, loose] = [unquoted(wanted), loosely(wanted)];
    return [(field, at) => field.values[at] === wanted, (field, at) => field.values[at] === plain, (field, at) => field.loose[at] === loose]
      .map((same) => (field, at) => same(field, at) && (isNamed || at !== field.none));
  };
  for (const [strictness, same] of sameAs(term, false).entries()) {
    const found = marked(keys, same) ?? marked(others, same) ??
      (name && marked(name === "key" && !named.length ? keys : named, sameAs(value, true)[strictness]));
    if (found) return found;
  }
  return null;
}

function containing(term, some) {
  const [, name, value] = term.match(NAMED) ?? [];
  const [small, error] = [loosely(term), name === "error" && loosely(value)];
  const searched = some.filter((field) => !["outcome", "worker"].includes(field.name));
  return marked(searched, (field, at) => at !== field.none &&
    (field.name === small || field.loose[at].includes(field.role === "errors" && error ? error : small)));
}

function howMany(mask) {
  let sum = 0;
  for (let a = 0; a < mask.length; a++) sum += mask[a];
  return sum;
}

function inBoth(first, second) {
  const mask = new Uint8Array(all.size);
  for (let a = 0; a < mask.length; a++) mask[a] = first[a] & second[a];
  return mask;
}

// An exact match hides the `more` that only contain the text, until they are asked for. A key that
// the page has left out must never pass for a longer one, so there nothing stands in for it.
function findTerm(term, partly) {
  const [exact, loose] = [exactly(term), containing(term, fields)];
  if (exact && !loose) return exact;
  if (exact) {
    for (let a = 0; a < all.size; a++) loose.mask[a] |= exact.mask[a];
    return partly ? { ...loose, where: null, isKey: false } : { ...exact, more: howMany(loose.mask) - howMany(exact.mask) };
  }
  const isUnsure = fields.some(isPartial);
  const sure = loose?.isPartial && !partly ? containing(term, fields.filter((field) => !isPartial(field))) : loose;
  if (sure) return { ...sure, isKey: false, isInexact: true, isPartial: isUnsure, more: howMany(loose.mask) - howMany(sure.mask) };
  return { mask: new Uint8Array(all.size), isNothing: true, isPartial: isUnsure, more: loose ? howMany(loose.mask) : 0 };
}

// The text is first tried as one value, which may have spaces. Otherwise each term must match.
function find(typed, partly) {
  const query = typed.trim();
  if (!query) return { mask: new Uint8Array(all.size).fill(1), where: [] };
  const [whole, terms] = [findTerm(query, partly), query.match(TERMS)];
  if (terms.length === 1 || !whole.isNothing) return whole;
  const each = terms.map((term) => findTerm(term, partly));
  const any = (name) => each.some((found) => found[name]);
  return {
    mask: each.map(({ mask }) => mask).reduce(inBoth),
    where: each.every(({ where }) => where) ? each.flatMap(({ where }) => where) : null,
    isKey: any("isKey"), isInexact: any("isInexact"), isPartial: any("isPartial"), isNothing: any("isNothing"),
  };
}

// The search with one more condition, in place of any other on that name.
function withTerm(typed, name, value) {
  const term = `${quoted(name)}=${quoted(value)}`;
  const whole = typed.trim();
  const terms = /\s/.test(whole) && exactly(whole) && !NAMED.test(whole) ? [quoted(whole)] : whole.match(TERMS) ?? [];
  return [...terms.filter((each) => unquoted(each.match(NAMED)?.[1] ?? "") !== name), term].join(" ");
}
