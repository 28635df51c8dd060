// The table of self and inclusive costs. It follows the flame graph's metric and the timeline's selection.

function buildFunctionTable(graph) {
  const { names, kinds, values, topDownPaths: paths } = graph;
  const selfCosts = new Float64Array(names.length), inclusiveCosts = new Float64Array(names.length);
  const lastPaths = new Int32Array(names.length).fill(-1); // so that recursion counts once
  let total = 0;
  values.forEach((value, index) => {
    if (!value) return;
    const path = paths.getPath(index);
    total += value;
    selfCosts[path[graph.findLeaf(path, index)]] += value;
    for (const frame of path) {
      if (lastPaths[frame] !== index) inclusiveCosts[frame] += value;
      lastPaths[frame] = index;
    }
  });
  const rows = [...names.keys()].filter(frame => inclusiveCosts[frame] && (kinds[frame] !== "key" || !graph.hasCode));
  rows.sort((a, b) => selfCosts[b] - selfCosts[a] || inclusiveCosts[b] - inclusiveCosts[a]);
  const createColumn = (heading, getCell, isNumber) => ({ heading, cells: rows.map(getCell), is_number: isNumber, group: "" });
  return {
    heading: `Self and inclusive ${graph.measure.heading}`,
    columns: [
      createColumn("self", frame => formatPercent(selfCosts[frame] / total), true),
      createColumn("inclusive", frame => formatPercent(inclusiveCosts[frame] / total), true),
      createColumn("kind", frame => kinds[frame], false),
      createColumn("name", frame => names[frame], false),
    ],
    footer: "",
    initialRowCount: 20,
  };
}
