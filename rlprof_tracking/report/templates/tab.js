// Our TensorBoard tab: a list of the runs that have a report, above the chosen report.

const STYLE = `
  html, body { height: 100%; margin: 0; }
  body { display: flex; flex-direction: column; background: Canvas; font: 14px system-ui, sans-serif; }
  nav { display: flex; align-items: center; gap: 8px; padding: 8px 16px; border-bottom: 1px solid #8885; }
  select, button { min-width: 0; padding: 4px 8px; font: inherit; }
  iframe { flex: 1; min-height: 0; border: 0; }
`;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// A frame's prefers-color-scheme follows the page around it, so the report takes TensorBoard's theme.
function followTheme() {
  const host = window.parent.document.body;
  const apply = () => {
    document.documentElement.style.colorScheme = host.classList.contains("dark-mode") ? "dark" : "light";
  };
  new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  apply();
}

export async function render() {
  add(document.head, "style", { textContent: STYLE });
  followTheme();
  const bar = add(document.body, "nav");
  add(bar, "label", { textContent: "Run", htmlFor: "run" });
  const picker = add(bar, "select", { id: "run" });
  const button = add(bar, "button", { textContent: "Refresh" });
  const message = add(bar, "span", { role: "status" });
  const frame = add(document.body, "iframe", { title: "Report", sandbox: "" });

  function show() {
    frame.hidden = !picker.value;
    if (picker.value) frame.src = `report?${new URLSearchParams({ run: picker.value })}`;
  }

  async function refresh() {
    const response = await fetch("runs").catch(() => null);
    if (!response?.ok) {
      message.textContent = "TensorBoard did not answer.";
      return;
    }
    const runs = await response.json();
    const newest = [...runs].sort((a, b) => b.written - a.written)[0];
    const chosen = runs.find((run) => run.name === picker.value) ?? newest;
    picker.replaceChildren(...runs.map((run) => new Option(run.name, run.name, false, run === chosen)));
    message.textContent = runs.length ? "" : "No run has a report yet. A run writes its report when it ends.";
    show();
  }

  picker.addEventListener("change", show);
  button.addEventListener("click", refresh);
  await refresh();
}
