// What a page gains from a script: zoom and search in the flame graph, and whatever a hover shows, by key and by touch.
// A page calls `enhance` itself. In TensorBoard, where it may run no script, our tab calls it from outside.

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(parent.ownerDocument.createElement(tag), properties));
}

function titleOf(mark) {
  return mark.getAttribute("title") ?? mark.querySelector("title").textContent;
}

// A chart is one stop for the Tab key. Within it the arrow keys move from mark to mark.
function makeReachable(chart, marks, readout, neighbour) {
  const prefix = chart.dataset.name ? `${chart.dataset.name}: ` : "";
  chart.setAttribute("role", "group");
  for (const mark of marks) {
    mark.setAttribute("tabindex", mark === marks[0] ? 0 : -1);
    mark.setAttribute("role", mark.matches(".flames b") ? "button" : "img");
    mark.setAttribute("aria-label", prefix + titleOf(mark));
  }
  chart.addEventListener("focusin", ({ target }) => {
    if (!marks.includes(target)) return;
    for (const mark of marks) mark.setAttribute("tabindex", mark === target ? 0 : -1);
    readout.textContent = prefix + titleOf(target);
  });
  chart.addEventListener("focusout", () => (readout.textContent = ""));
  chart.addEventListener("keydown", (event) => {
    if (!event.key.startsWith("Arrow") || event.altKey) return;
    event.preventDefault();
    neighbour(event.target, event.key)?.focus();
  });
}

function explain(chart, marks, readout) {
  const step = (mark, key) => marks[marks.indexOf(mark) + (key === "ArrowRight" || key === "ArrowUp" ? 1 : -1)];
  makeReachable(chart, marks, readout, step);
  let turn = -1;
  // A finger misses a thin mark. It then gets the nearest, or where all are as wide as the chart, each in turn.
  chart.addEventListener("click", ({ target, clientX }) => {
    const distance = (mark) => {
      const { left, right } = mark.getBoundingClientRect();
      return Math.max(left - clientX, clientX - right, 0);
    };
    const least = Math.min(...marks.map(distance));
    const nearest = marks.filter((mark) => distance(mark) === least);
    turn += 1;
    (marks.includes(target) ? target : nearest[turn % nearest.length]).focus();
  });
}

// Each box comes after the one that it hangs from.
function readBoxes(graph) {
  const lastInRow = [];
  return [...graph.children].map((element) => {
    const row = Number(element.dataset.row);
    const box = { element, row, left: parseFloat(element.style.left), width: parseFloat(element.style.width) };
    box.path = [...(lastInRow[row - 1]?.path ?? []), box];
    return (lastInRow[row] = box);
  });
}

function flameGraph(graph, readout) {
  const boxes = readBoxes(graph);
  const boxOf = new Map(boxes.map((box) => [box.element, box]));
  const controls = graph.previousElementSibling;
  const [back, reset] = controls.querySelectorAll("button");
  const search = controls.querySelector("input");
  let zooms = []; // the boxes that have been zoomed to, the present one last

  function zoom(history) {
    zooms = history;
    const top = zooms.at(-1) ?? { left: 0, width: 100, path: [] };
    for (const box of boxes) {
      const isAbove = top.path.includes(box);
      box.element.hidden = zooms.length > 0 && !isAbove && !box.path.includes(top);
      box.element.style.left = isAbove ? "0" : `${(100 * (box.left - top.left)) / top.width}%`;
      box.element.style.width = isAbove ? "100%" : `${(100 * box.width) / top.width}%`;
      box.element.tabIndex = box === (zooms.at(-1) ?? boxes[0]) ? 0 : -1; // the last one in focus may be hidden now
    }
    for (const button of [back, reset]) button.setAttribute("aria-disabled", zooms.length === 0);
  }

  function find() {
    const wanted = search.value.trim().toLowerCase();
    const found = boxes.filter((box) => wanted && titleOf(box.element).toLowerCase().includes(wanted));
    for (const box of boxes) box.element.classList.toggle("found", found.includes(box));
    const outermost = found.filter((box) => box.path.find((above) => found.includes(above)) === box);
    const share = outermost.reduce((sum, box) => sum + box.width, 0).toFixed(1);
    const result = found.length ? `${found.length} found, ${share} % of the time` : "Nothing found";
    controls.querySelector("output").textContent = wanted ? result : "";
    return found;
  }

  function neighbour(element, key) {
    const box = boxOf.get(element);
    const shown = boxes.filter((other) => !other.element.hidden);
    const inRow = shown.filter((other) => other.row === box.row);
    return {
      ArrowLeft: inRow[inRow.indexOf(box) - 1],
      ArrowRight: inRow[inRow.indexOf(box) + 1],
      ArrowUp: box.path.at(-2),
      ArrowDown: shown.find((other) => other.path.at(-2) === box),
    }[key]?.element;
  }

  function zoomTo(box) {
    if (!box) return;
    if (box !== zooms.at(-1)) zoom([...zooms, box]);
    box.element.focus();
  }

  makeReachable(graph, [...boxOf.keys()], readout, neighbour);
  graph.addEventListener("click", ({ target }) => zoomTo(boxOf.get(target.closest("b"))));
  graph.addEventListener("keydown", (event) => {
    if (event.key === "Enter" || event.key === " ") {
      zoomTo(boxOf.get(event.target));
    } else if (event.key === "Escape") {
      zoom(zooms.slice(0, -1));
      (event.target.hidden ? zooms.at(-1).element : event.target).focus();
    } else {
      return;
    }
    event.preventDefault();
  });
  back.addEventListener("click", () => zoom(zooms.slice(0, -1)));
  reset.addEventListener("click", () => zoom([]));
  search.addEventListener("input", find);
  search.addEventListener("keydown", (event) => {
    if (event.key === "Enter") zoomTo(find().sort((one, other) => other.width - one.width)[0]);
  });
  controls.hidden = false;
  zoom([]);

  // A box is known by its path, since its share changes as the run goes on.
  const nameOf = (box) => box.path.map(({ element }) => element.textContent).join("\n");
  return {
    save: () => ({ zooms: zooms.map(nameOf), search: search.value }),
    restore(saved) {
      zoom(saved.zooms.map((name) => boxes.find((box) => nameOf(box) === name)).filter(Boolean));
      search.value = saved.search;
      find();
    },
  };
}

// Returns a function that gives the reader's place. As `earlier`, that is taken up in a newer page of the same run.
function enhance(page, earlier = null) {
  const readout = add(page.body, "p", { className: "readout" });
  for (const chart of page.querySelectorAll("svg, .bar div")) {
    const titled = [...chart.querySelectorAll("title")].map((title) => title.parentNode);
    const marks = [...titled, ...chart.querySelectorAll("[title]")];
    if (marks.length) explain(chart, marks, readout);
  }
  const graph = page.querySelector(".flames");
  const flames = graph?.previousElementSibling?.matches(".controls") ? flameGraph(graph, readout) : null;
  const folds = [...page.querySelectorAll("details")];
  const nameOf = (fold) => `${fold.closest("section").id} ${fold.querySelector("summary").textContent}`;
  if (earlier) {
    for (const fold of folds) fold.open = earlier.folds.get(nameOf(fold)) ?? fold.open;
    if (earlier.flames) flames?.restore(earlier.flames);
    page.defaultView.scrollTo(0, earlier.top);
  }
  return () => ({
    folds: new Map(folds.map((fold) => [nameOf(fold), fold.open])),
    flames: flames?.save(),
    top: page.defaultView.scrollY,
  });
}
