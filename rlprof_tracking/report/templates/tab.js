// Our TensorBoard tab: a list of the profiled runs, above the report of the run that the page's address names,
// or the comparison of the runs that it names. It is served after page.js, whose functions it uses.

const STYLE = `
  html, body { height: 100%; margin: 0; }
  body { display: flex; flex-direction: column; background: Canvas; font: 14px system-ui, sans-serif; }
  nav { position: relative; display: flex; flex-wrap: wrap; align-items: center; gap: 8px; padding: 8px 16px; border-bottom: 1px solid #8885; }
  select, button, summary { padding: 4px 8px; font: inherit; white-space: nowrap; }
  select { flex: 0 1 24em; min-width: 6em; width: 6em; text-overflow: ellipsis; }
  summary { cursor: pointer; }
  fieldset {
    position: absolute; z-index: 1; left: 16px; right: 16px; min-width: 0; max-width: 48em; max-height: 60vh;
    margin: 8px 0; overflow: auto; border: 1px solid #888; background: Canvas; overflow-wrap: anywhere;
  }
  fieldset label { display: block; padding: 4px 0; }
  [role=status] { flex-basis: 100%; overflow-wrap: anywhere; }
  [role=status]:empty { display: none; }
  iframe { flex: 1; min-height: 0; border: 0; }
`;
const PARAMETER = "rlprofRun";
const TICKED = "rlprofCompare";
const POLL_MS = 10_000;
const NO_ANSWER = "TensorBoard did not answer.";
const board = window.parent;

// A frame's prefers-color-scheme follows the page around it, so the report takes TensorBoard's theme.
function followTheme() {
  const host = board.document.body;
  const apply = () => {
    document.documentElement.style.colorScheme = host.classList.contains("dark-mode") ? "dark" : "light";
  };
  new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  apply();
}

// The run is named after the address's "#". TensorBoard keeps what stands there, whereas it rewrites the query.
function linked(parameter) {
  return new URLSearchParams(board.location.hash.slice(1)).get(parameter);
}

function tickedRuns() {
  return linked(TICKED)?.split("\n") ?? [];
}

function linkTo(run, ticked = []) {
  const isOurs = (part) => [PARAMETER, TICKED].includes(part.split("=")[0]);
  const parts = board.location.hash.slice(1).split("&").filter((part) => !isOurs(part));
  parts.push(`${PARAMETER}=${encodeURIComponent(run)}`);
  if (ticked.length) parts.push(`${TICKED}=${encodeURIComponent(ticked.join("\n"))}`);
  const address = new URL(board.location.href);
  address.hash = parts.join("&");
  return address;
}

export async function render() {
  add(document.head, "style", { textContent: STYLE });
  followTheme();
  const bar = add(document.body, "nav");
  add(bar, "label", { textContent: "Run", htmlFor: "run" });
  const picker = add(bar, "select", { id: "run" });
  const chooser = add(bar, "details");
  const chooserTitle = add(chooser, "summary", { textContent: "Compare" });
  const boxes = add(chooser, "fieldset");
  const button = add(bar, "button", { textContent: "Refresh" });
  const message = add(bar, "span", { role: "status" });
  let runs = [];
  let chosen = null;
  let shown = null; // the page's address, and the state of its runs
  let listed = "";
  let readersPlace = null;

  // Each page gets a new frame, since loading another into the same would add a step to the browser's history.
  // The frame runs no script, but we may reach into it, also to keep the reader's place over a refresh.
  async function showPage(pageRuns) {
    const query = new URLSearchParams(pageRuns.map(({ name }) => ["run", name]));
    const address = pageRuns.length ? `${pageRuns.length > 1 ? "compare" : "report"}?${query}` : null;
    const wanted = JSON.stringify([address, pageRuns]);
    if (wanted === shown) return;
    shown = wanted;
    const response = address && (await fetch(address).catch(() => null));
    const srcdoc = await response?.text();
    if (shown !== wanted) return;
    const old = document.querySelector("iframe");
    const place = old?.name === address ? readersPlace?.() : null;
    readersPlace = place && (() => place); // until the new frame has loaded
    old?.remove();
    if (!response?.ok) {
      if (address) message.textContent = srcdoc ?? NO_ANSWER;
      shown = null;
      return;
    }
    const properties = { title: "Report", name: address, sandbox: "allow-same-origin", srcdoc };
    const frame = add(document.body, "iframe", properties);
    frame.addEventListener("load", () => {
      readersPlace = enhance(frame.contentDocument, place);
      frame.contentDocument.addEventListener("pointerdown", () => (chooser.open = false));
    });
  }

  function list() {
    const options = runs.map(({ name, status }) => [status ? `${name} (${status})` : name, name]);
    if (listed === (listed = JSON.stringify(options))) return;
    picker.replaceChildren(...options.map(([label, name]) => new Option(label, name)));
    boxes.replaceChildren("Tick two or more. The first that you tick is the baseline.");
    for (const [label, name] of options) {
      const row = add(boxes, "label");
      add(row, "input", { type: "checkbox", value: name });
      row.append(` ${label}`);
    }
  }

  function show() {
    const newest = [...runs].sort((a, b) => b.changed - a.changed)[0];
    chosen = linked(PARAMETER) ?? chosen ?? newest?.name ?? null;
    if (chosen !== null && linked(PARAMETER) === null) board.location.replace(linkTo(chosen, tickedRuns()));
    const named = (names) => names.flatMap((wanted) => runs.filter(({ name }) => name === wanted));
    const ticked = named(tickedRuns());
    const isComparison = ticked.length > 1;
    list();
    picker.value = isComparison ? "" : chosen;
    for (const box of boxes.querySelectorAll("input")) box.checked = ticked.some(({ name }) => name === box.value);
    chooserTitle.textContent = ticked.length ? `Compare (${ticked.length})` : "Compare";
    const pageRuns = isComparison ? ticked : named([chosen]);
    const absent = chosen === null ? "No run has a report yet." : `There is no report of ${chosen}.`;
    message.textContent = isComparison ? "" : (pageRuns[0]?.note ?? absent);
    showPage(pageRuns);
  }

  async function refresh() {
    const response = await fetch("runs").catch(() => null);
    if (!response?.ok) {
      message.textContent = NO_ANSWER;
      return;
    }
    runs = await response.json();
    show();
  }

  picker.addEventListener("change", () => board.location.assign(linkTo(picker.value)));
  boxes.addEventListener("change", ({ target }) => {
    const others = tickedRuns().filter((name) => name !== target.value);
    board.location.assign(linkTo(chosen, target.checked ? [...others, target.value] : others));
  });
  chooser.addEventListener("keydown", ({ key }) => (chooser.open &&= key !== "Escape"));
  button.addEventListener("click", refresh);
  board.addEventListener("hashchange", show);
  setInterval(() => document.hidden || !window.innerWidth || refresh(), POLL_MS);
  await refresh();
}
