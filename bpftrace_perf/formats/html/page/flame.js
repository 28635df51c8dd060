// The paths are sorted, so a box is the range [first, end) of paths that share their first `depth` frames.

const ROW_HEIGHT = 19, MIN_BOX_WIDTH_PX = 0.5, MIN_LABEL_WIDTH_PX = 28;

// The first hue, the range of hues, and the saturation in the light theme.
const KIND_COLORS = {
  native: [2, 24, 88], inlined: [325, 20, 70], kernel: [40, 14, 88], python: [200, 24, 75], jit: [95, 45, 55], key: [215, 1, 10],
};

function getKindColor(kind, hash, dark, saturationFactor = 1) {
  const [hue, hueRange, saturation] = KIND_COLORS[kind];
  return `hsl(${hue + hash % hueRange} ${saturation * saturationFactor * (dark ? 0.66 : 1)}% ${(dark ? 29 : 73) + hash % 7}%)`;
}

const getBoxSum = (sums, box) => sums[box.end] - sums[box.first];
const getBoxShare = (sums, box) => getBoxSum(sums, box) / sums.at(-1);

class FlameGraph {
  constructor(data, frames, timeline) {
    Object.assign(this, data, { timeline, onUpdate: () => {}, hasCode: data.kinds.some(kind => kind !== "key") });
    this.paths = this.topDownPaths = new PathSet(frames, data.lengths);
    this.root = this.focus = { depth: 0, first: 0, end: data.lengths.length, name: -1 };
    this.isDiff = "before" in data.measures[0];
    this.canvas = createElement("canvas", { role: "img", ariaLabel: "Flame graph", onclick: event => this.zoom(this.findBox(event)) });
    // The canvas is only as tall as the viewport: the deepest stacks would exceed the browsers' size limit.
    this.scrollContent = createElement("div", {}, this.canvas);
    this.viewport = createElement("div", { className: "viewport", onscroll: () => this.paint() }, this.scrollContent);
    this.status = createElement("p", { className: "status" });
    this.section = createElement("section", { className: "flame" }, this.createControls(), this.viewport, this.createLegend(), this.status);
    addTooltip(this.canvas, event => this.describe(this.findBox(event)));
    new ResizeObserver(() => requestAnimationFrame(() => this.layOut())).observe(this.viewport);
  }

  createControls() {
    const createSelect = (label, texts) => createElement(
      "select", { ariaLabel: label, hidden: texts.length < 2, onchange: () => this.updateMetric() },
      ...texts.map(text => createElement("option", {}, text)));
    this.metricSelect = createSelect("Weigh by", this.measures.map(measure => measure.heading));
    this.sideSelect = createSelect("Widths", this.isDiff ? ["widths after", "widths before"] : []);
    this.search = createElement("input", { type: "search", placeholder: "Search", ariaLabel: "Search", oninput: () => this.updateSearch() });
    this.invert = createElement("button", { ariaPressed: false, onclick: () => this.toggleInversion() }, "Invert");
    this.reset = createElement("button", { onclick: () => this.zoom(this.root) }, "Zoom out");
    return createElement(
      "div", { className: "controls" }, createElement("h2", {}, this.isDiff ? "Differential flame graph" : "Flame graph"),
      this.search, this.metricSelect, this.sideSelect, this.invert, this.reset);
  }

  createLegend() {
    const kinds = this.isDiff ? [] : Object.keys(KIND_COLORS).filter(kind => this.kinds.includes(kind));
    const createEntry = kind => createElement("span", {}, createStyledElement("i", { background: getKindColor(kind, 10, false) }), kind);
    return createElement("p", { className: "legend" }, ...kinds.map(createEntry));
  }

  // Returns the index of the innermost function in `path`. Keys such as `level` follow it.
  // The self cost of a wait goes to the code that asked for it, `selfDepths` frames above the scheduler.
  findLeaf(path, pathIndex) {
    const index = path.findLastIndex(frame => this.kinds[frame] !== "key");
    return index < 0 ? path.length - 1 : index - (this.selfDepths?.[pathIndex] ?? 0);
  }

  toggleInversion() {
    const isInverted = this.paths === this.topDownPaths;
    this.invertedPaths ??= this.topDownPaths.invert((path, index) => this.findLeaf(path, index));
    this.paths = isInverted ? this.invertedPaths : this.topDownPaths;
    this.invert.ariaPressed = isInverted;
    this.focus = this.root;
    this.updateMetric();
  }

  updateMetric() {
    this.measure = this.measures[this.metricSelect.selectedIndex];
    this.values = this.timeline?.applyMetric(this.metricSelect.selectedIndex, this.measure) ?? this.measure.values;
    const sumInPathOrder = values => computePrefixSums(Float64Array.from(this.paths.sourceIndices, index => values[index]));
    this.after = sumInPathOrder(this.values);
    this.before = this.isDiff ? sumInPathOrder(this.measure.before) : null;
    this.isAbsolute = "costUnit" in this.measure;
    this.sums = this.sideSelect.selectedIndex === 1 ? this.before : this.after;
    if (!getBoxSum(this.sums, this.focus)) this.focus = this.root;
    this.updateSearch();
    this.onUpdate();
  }

  updateSearch() {
    this.matches = this.search.value ? this.names.map(createMatcher(this.search.value)) : null;
    let text = this.isDiff
      ? `Red has a larger ${this.isAbsolute ? "cost" : "share"} than before, and blue a smaller. What is gone shows with the widths before.`
      : `Width is ${this.measure.heading}. Click to zoom; Esc zooms out.`;
    if (this.matches) {
      let matchedSum = 0;
      for (let path = 0; path < this.lengths.length; path++) {
        if (this.paths.getPath(path).some(frame => this.matches[frame])) matchedSum += this.sums[path + 1] - this.sums[path];
      }
      text = `Matched: ${formatPercent(matchedSum / this.sums.at(-1))} of all.`;
    }
    this.status.textContent = text;
    this.layOut();
  }

  zoom(box) {
    if (!box) return;
    this.focus = box;
    this.layOut();
  }

  // Paths that end at the box come first, and have no frame below it.
  *children({ depth, first, end }) {
    const { frames, starts, lengths } = this.paths;
    const getFrameIndex = path => lengths[path] > depth ? frames[starts[path] + depth] : -1;
    while (first < end) {
      const name = getFrameIndex(first);
      let next = first + 1;
      while (next < end && getFrameIndex(next) === name) next++;
      if (name >= 0) yield { depth: depth + 1, first, end: next, name };
      first = next;
    }
  }

  layOut() {
    const { focus, sums } = this;
    this.width = this.viewport.clientWidth;
    if (!this.width || !sums) return;
    const scale = this.width / (getBoxSum(sums, focus) || 1);
    const getX = path => (sums[Math.max(focus.first, Math.min(path, focus.end))] - sums[focus.first]) * scale;
    this.levels = [];
    for (let level = [{ ...this.root, left: 0, right: this.width }]; level.length;) {
      this.levels.push(level);
      const nextLevel = [];
      for (const parent of level) {
        for (const box of this.children(parent)) {
          box.left = getX(box.first);
          box.right = getX(box.end);
          if (box.right - box.left >= MIN_BOX_WIDTH_PX) nextLevel.push(box);
        }
      }
      level = nextLevel;
    }
    if (this.isDiff) {
      // A change below one percentage point never gets full saturation.
      this.maxChange = this.levels.flat().reduce((maximum, box) => Math.max(maximum, Math.abs(this.getChange(box)) || 0), 0.01);
    }
    this.reset.disabled = !focus.depth;
    this.scrollContent.style.height = `${this.levels.length * ROW_HEIGHT}px`;
    this.paint();
  }

  getChange(box) {
    if (this.isAbsolute) return (getBoxSum(this.after, box) - getBoxSum(this.before, box)) / Math.max(this.after.at(-1), this.before.at(-1));
    return getBoxShare(this.after, box) - getBoxShare(this.before, box);
  }

  getColor(box) {
    const dark = isDark();
    if (this.matches?.[box.name]) return dark ? "#9a3fc4" : "#dc9bff";
    if (this.isDiff) {
      const change = this.getChange(box) || 0, strength = Math.sqrt(Math.abs(change) / this.maxChange);
      return `hsl(${change > 0 ? 4 : 214} ${80 * strength}% ${dark ? 25 + 17 * strength : 91 - 23 * strength}%)`;
    }
    let hash = 0;
    for (const character of this.getLabel(box).slice(-48)) hash = (hash * 31 + character.codePointAt(0)) % 9973;
    return getKindColor(this.kinds[box.name] ?? "key", hash, dark, this.matches ? 0.25 : 1);
  }

  getLabel(box) {
    return this.names[box.name] ?? "all";
  }

  paint() {
    const { canvas, viewport } = this, height = viewport.clientHeight, context = canvas.getContext("2d");
    canvas.style.height = `${Math.min(height, this.levels.length * ROW_HEIGHT)}px`;
    canvas.width = this.width * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "12px system-ui, sans-serif";
    const top = Math.max(0, Math.floor(viewport.scrollTop / ROW_HEIGHT));
    for (const box of this.levels.slice(top, top + height / ROW_HEIGHT + 2).flat()) {
      const y = box.depth * ROW_HEIGHT - viewport.scrollTop, width = box.right - box.left;
      context.globalAlpha = box.depth < this.focus.depth ? 0.55 : 1;
      context.fillStyle = this.getColor(box);
      context.fillRect(box.left, y, width > 3 ? width - 1 : width, ROW_HEIGHT - 1);
      if (width < MIN_LABEL_WIDTH_PX) continue;
      const getFitRatio = text => (width - 8) / context.measureText(text).width;
      let text = this.getLabel(box);
      if (this.kinds[box.name] === "key" && getFitRatio(text) < 1) text = text.replace(/^\w+: /, ""); // drop the "key: " prefix first
      const fitRatio = getFitRatio(text);
      context.fillStyle = isDark() ? "#f4f6f8" : "#1c2128";
      const visibleText = fitRatio >= 1 ? text : `${text.slice(0, Math.max(1, text.length * fitRatio - 2))}\u2026`;
      context.fillText(visibleText, box.left + 4, y + 13, width - 6);
    }
  }

  findBox(event) {
    const level = this.levels[Math.floor((event.offsetY + this.viewport.scrollTop) / ROW_HEIGHT)];
    return level?.find(box => box.left <= event.offsetX && event.offsetX < box.right);
  }

  describe(box) {
    if (!box) return null;
    if (this.isAbsolute) {
      const before = getBoxSum(this.before, box), after = getBoxSum(this.after, box), growth = 100 * (after / before - 1);
      const formatCost = cost => `${cost.toLocaleString("en-US", { maximumFractionDigits: 1 })} ${this.measure.costUnit}`.trim();
      const change = before ? `${growth > 0 ? "+" : ""}${growth.toFixed(1)}%` : "new";
      return `${this.getLabel(box)}\n${formatCost(before)} before, ${formatCost(after)} after: ${change}`;
    }
    if (this.isDiff) {
      const points = 100 * this.getChange(box), change = Number.isNaN(points) ? "" : `: ${points > 0 ? "+" : ""}${points.toFixed(1)} points`;
      return `${this.getLabel(box)}\n${formatPercent(getBoxShare(this.before, box))} before, ${formatPercent(getBoxShare(this.after, box))} after${change}`;
    }
    const { heading, unit } = this.measure, sum = getBoxSum(this.sums, box);
    return `${this.getLabel(box)}\n${formatPercent(getBoxShare(this.sums, box))} of ${heading}: ${formatAmount(sum, unit)}`;
  }
}
