// The cost in each time bucket. A cell is the part of one path's cost that is in one bucket.

const formatSeconds = seconds => `${Number(seconds.toFixed(6)).toLocaleString("en-US", { maximumFractionDigits: 6 })} s`;

class Timeline {
  static async create(data) {
    const [cellPaths, cellBuckets, ...cellValues] = await Promise.all([
      decodeArray(Uint32Array, data.paths), decodeArray(Int32Array, data.buckets),
      ...data.values.map(values => decodeArray(Float64Array, values))]);
    return new Timeline({ ...data, cellPaths, cellBuckets, cellValues });
  }

  constructor(data) {
    Object.assign(this, data, { selection: null, anchor: null, onSelect: () => {} });
    this.bars = createElement("div", { className: "bars" });
    this.marker = createElement("div", { className: "selection", hidden: true });
    this.plot = createElement("div", { className: "timeline-plot" }, this.bars, ...this.heatMaps.map(map => this.createHeatMap(map)), this.marker);
    this.plot.onpointerdown = event => {
      this.plot.setPointerCapture(event.pointerId);
      this.anchor = this.findBucket(event);
      this.showSelection(this.getDraggedRange(event));
    };
    this.plot.onpointermove = event => this.anchor === null || this.showSelection(this.getDraggedRange(event));
    this.plot.onpointerup = event => {
      if (this.anchor !== null) this.select(this.getDraggedRange(event));
      this.anchor = null;
    };
    addTooltip(this.plot, event => this.describe(event));
    this.status = createElement("span", { className: "range" });
    this.reset = createElement("button", { onclick: () => this.select(null) }, "Whole run");
    const ticks = [0, 0.25, 0.5, 0.75, 1].map(fraction => createElement("span", {}, formatSeconds(this.getTime(fraction * this.bucketCount))));
    this.section = createElement(
      "section", { className: "timeline" },
      createElement("div", { className: "controls" }, createElement("h2", {}, "Timeline"), this.status, this.reset),
      this.plot, createElement("div", { className: "ticks" }, ...ticks));
    this.showSelection(null);
  }

  getTime(bucket) {
    return this.start + bucket * this.quantum;
  }

  formatRange({ first, end }) {
    return `${formatSeconds(this.getTime(first))} to ${formatSeconds(this.getTime(end))}`;
  }

  findBucket({ clientX }) {
    const { left, width } = this.plot.getBoundingClientRect();
    return Math.max(0, Math.min(Math.floor((clientX - left) / width * this.bucketCount), this.bucketCount - 1));
  }

  getDraggedRange(event) {
    const bucket = this.findBucket(event);
    return { first: Math.min(bucket, this.anchor), end: Math.max(bucket, this.anchor) + 1 };
  }

  showSelection(range) {
    this.marker.hidden = this.reset.disabled = !range;
    this.status.textContent = range ? this.formatRange(range) : "Drag to select a time range.";
    if (!range) return;
    this.marker.style.left = `${100 * range.first / this.bucketCount}%`;
    this.marker.style.width = `${100 * (range.end - range.first) / this.bucketCount}%`;
  }

  select(range) {
    this.showSelection(this.selection = range);
    this.onSelect();
  }

  // Draws the metric, and returns its value for each path within the selection.
  applyMetric(metricIndex, metric) {
    const values = this.cellValues[metricIndex], pathValues = new Float64Array(metric.values.length);
    const { first, end } = this.selection ?? { first: -1, end: this.bucketCount }; // [unsampled] is in bucket -1
    this.metric = metric;
    this.totals = new Float64Array(this.bucketCount);
    this.cellBuckets.forEach((bucket, cell) => {
      if (bucket >= 0) this.totals[bucket] += values[cell];
      if (first <= bucket && bucket < end) pathValues[this.cellPaths[cell]] += values[cell];
    });
    const maximum = Math.max(...this.totals) || 1;
    this.bars.replaceChildren(...Array.from(this.totals, total => createStyledElement("i", { height: `${100 * total / maximum}%` })));
    return pathValues;
  }

  // One pixel for each bucket and power of two.
  createHeatMap(map) {
    const canvas = createElement("canvas", { width: this.bucketCount, height: map.edges.length - 1, role: "img", ariaLabel: `Heat map of ${map.heading}` });
    const context = canvas.getContext("2d"), maximum = map.periods.flat().reduce((a, b) => Math.max(a, b), 1);
    map.periods.forEach((periods, level) => periods.forEach((period, bucket) => {
      context.fillStyle = `rgb(226 74 44 / ${period && 0.12 + 0.88 * Math.sqrt(period / maximum)})`;
      context.fillRect(bucket, canvas.height - 1 - level, 1, 1);
    }));
    map.canvas = canvas;
    const labels = [`${map.heading}: ${map.edges.at(-1)}`, map.edges[0]];
    return createElement("div", { className: "heat-map" }, canvas, ...labels.map(text => createElement("span", {}, text)));
  }

  describe(event) {
    const bucket = this.findBucket(event), range = this.formatRange({ first: bucket, end: bucket + 1 });
    for (const { canvas, heading, ranges, periods } of this.heatMaps) {
      const { top, height } = canvas.getBoundingClientRect();
      const level = canvas.height - 1 - Math.floor((event.clientY - top) / height * canvas.height);
      if (!periods[level]) continue;
      const share = periods[level][bucket] / periods.reduce((sum, row) => sum + row[bucket], 0);
      return `${range}\n${heading} ${ranges[level]}: ${formatPercent(share)} of events`;
    }
    return `${range}\n${this.metric.heading}: ${formatAmount(this.totals[bucket], this.metric.unit)}`;
  }
}
