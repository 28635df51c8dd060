// Addresses are parsed as BigInt to keep all 64 bits. An unknown value is null.
function getSortKey(cell, isNumber) {
  if (cell === "-") return null;
  if (!isNumber) return cell;
  if (cell.endsWith("new")) return Infinity;  // in a diff, growth from 0
  return cell.includes("0x") ? BigInt(cell.replace("+", "")) : parseFloat(cell.replace(/[,~]/g, ""));
}

function createCell(column, row) {
  const cell = column.cells[row];
  if (!column.heading) return createElement("td", { className: "bar" }, createStyledElement("div", { width: `${100 * cell}%` }));
  return createElement("td", { className: column.is_number ? "number" : "" }, cell);
}

function createGroupHeadings(columns) {
  const cells = [];
  for (const { group } of columns) {
    if (cells.at(-1)?.textContent === group) cells.at(-1).colSpan++;
    else cells.push(createElement("th", { className: "group" }, group));
  }
  return createElement("tr", { hidden: !columns.some(column => column.group) }, ...cells);
}

function createTablePanel({ heading, columns, footer, isOverview, initialRowCount = 100 }) {
  const rowIndices = Array.from(columns[0]?.cells ?? [], (_, row) => row), body = createElement("tbody");
  let order = rowIndices, visibleCount = initialRowCount;
  const filter = createElement("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter", hidden: isOverview || rowIndices.length < 10, oninput: renderRows });
  const moreButton = createElement("button", { onclick: () => { visibleCount *= 2; renderRows(); } });

  function renderRows() {
    const accepts = createMatcher(filter.value), keys = columns.filter(column => column.heading);
    const rows = filter.value ? order.filter(row => keys.some(column => accepts(column.cells[row]))) : order;
    body.replaceChildren();
    for (const row of rows.slice(0, visibleCount)) body.append(createElement("tr", {}, ...columns.map(column => createCell(column, row))));
    moreButton.hidden = rows.length <= visibleCount;
    moreButton.textContent = `Show more of ${formatInteger(rows.length)} rows`;
  }

  function sort(column, header) {
    const isDescending = header.ariaSort ? header.ariaSort === "ascending" : column.is_number;
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = isDescending ? "descending" : "ascending";
    const keys = column.cells.map(cell => getSortKey(cell, column.is_number)), sign = isDescending ? -1 : 1;
    // Ties from rounding are broken by the report's order, which is descending.
    order = [...rowIndices].sort((a, b) =>
      (keys[a] === null) - (keys[b] === null) || sign * ((keys[a] > keys[b]) - (keys[a] < keys[b]) || b - a));
    renderRows();
  }

  const headers = columns.map(column => {
    const header = createElement("th", { className: column.is_number ? "number" : "" });
    if (column.heading) header.append(createElement("button", { onclick: () => sort(column, header) }, column.heading));
    return header;
  });
  renderRows();
  const table = createElement("table", {}, createElement("thead", {}, createGroupHeadings(columns), createElement("tr", {}, ...headers)), body);
  return createElement(
    "section", { className: "table" }, createElement("div", { className: "controls" }, createElement("h2", {}, heading), filter),
    createElement("div", { className: "scrolls" }, table), moreButton, createElement("p", {}, footer));
}

// The x axis is logarithmic. Buckets differ in width on it, so a bar's area represents its share.
function createHistogramPanel({ heading, edges, samples, period, footer }) {
  const logs = edges.map(Math.log2), span = logs.at(-1) - logs[0], total = period.reduce((a, b) => a + b);
  const toCssPercent = length => `${100 * length / span}%`;
  const heights = period.map((value, index) => value / (logs[index + 1] - logs[index])), maxHeight = Math.max(...heights);
  const plot = createElement("div", { className: "plot" });
  heights.forEach((height, index) => {
    const bar = createStyledElement("i", { height: height ? `max(1px, ${100 * height / maxHeight}%)` : 0 });
    const slot = createStyledElement("div", { left: toCssPercent(logs[index] - logs[0]), width: toCssPercent(logs[index + 1] - logs[index]) }, bar);
    const range = [...new Set([edges[index], edges[index + 1] - 1])].map(formatInteger).join("-");
    addTooltip(slot, () => `${range} cycles\n${formatPercent(period[index] / total)} of events, ${formatInteger(samples[index])} samples`);
    plot.append(slot);
  });
  const ticks = [];
  for (let power = Math.ceil(logs[0]); power <= logs.at(-1); power += Math.ceil(span / 8)) ticks.push(2 ** power);
  for (const tick of ticks.length > 1 ? ticks : [edges[0], edges.at(-1)]) {
    plot.append(createStyledElement("span", { left: toCssPercent(Math.log2(tick) - logs[0]) }, formatInteger(tick)));
  }
  return createElement("section", { className: "histogram" }, createElement("h2", {}, heading), plot, createElement("p", {}, `Cycles: ${footer}`));
}
