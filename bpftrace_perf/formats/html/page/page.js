const report = JSON.parse(getById("data").textContent);
const contentByEvent = new Map();
let selectedEvent = null, flame = null;

async function buildContent(event) {
  const timeline = event.flame?.timeline && await Timeline.create(event.flame.timeline);
  const graph = event.flame && new FlameGraph(event.flame, await decodeArray(Uint32Array, event.flame.frames), timeline);
  const createTables = isOverview => event.tables.filter(table => table.isOverview === isOverview).map(createTablePanel);
  const functionTable = createElement("div", { className: "functions" });
  // Percentiles cannot be computed for a selection, so these panels are hidden during one.
  const wholeRunPanels = createElement(
    "div", { className: "whole-run" },
    createElement("div", { className: "overview" }, ...createTables(true), ...event.histograms.map(createHistogramPanel)),
    ...createTables(false));
  if (timeline) timeline.onSelect = () => graph.updateMetric();
  if (timeline || event.hasStacks) {
    graph.onUpdate = () => {
      functionTable.replaceChildren(createTablePanel(buildFunctionTable(graph)));
      wholeRunPanels.hidden = Boolean(timeline?.selection);
    };
  }
  const parts = [
    createElement("p", {}, event.captions.join(" ")),
    timeline?.section ?? "",
    graph?.section ?? createElement("section", { hidden: event.name === "stat" }, "No samples to draw."),
    functionTable,
    wholeRunPanels,
  ];
  return { graph, parts };
}

async function selectEvent(event) {
  selectedEvent = event;
  if (!contentByEvent.has(event)) contentByEvent.set(event, buildContent(event));
  const { graph, parts } = await contentByEvent.get(event);
  if (selectedEvent !== event) return;
  [...getById("events").children].forEach((tab, index) => { tab.ariaPressed = report.events[index] === event; });
  document.querySelector("main").replaceChildren(...parts);
  flame = graph;
  flame?.updateMetric();
  performance.mark("drawn");
}

function setTheme(dark) {
  document.documentElement.classList.toggle("dark", dark);
  flame?.layOut();
}

const darkScheme = matchMedia("(prefers-color-scheme: dark)");
setTheme(darkScheme.matches);
darkScheme.onchange = () => setTheme(darkScheme.matches);
getById("theme").onclick = () => setTheme(!isDark());
onresize = () => flame?.layOut();
onkeydown = ({ key, target }) => {
  if (key === "Escape" && !target.matches("input")) flame?.zoom(flame.root);
};

for (const id of ["subtitle", "host"]) getById(id).textContent = report[id] ?? "";
for (const id of ["findings", "notes"]) getById(id).append(...report[id].map(text => createElement("li", {}, text)));
if (report.events.length > 1) {
  getById("events").append(...report.events.map(event => createElement("button", { onclick: () => selectEvent(event) }, event.name)));
}
selectEvent(report.events.find(event => event.flame) ?? report.events[0]);
