// All layers over the steps, with a row for each layer or, if there are many, for each module.

const DECADES = 2; // The colours saturate this far from a layer's median.
const CELL_PIXELS = 3;
const RING_PIXELS = 9;
// These lie beyond the colours of finite values.
const [NO_VALUE, NONFINITE] = [-DECADES - 1, DECADES + 1];

function startHeatMap({ names, series, tree, alerts, chosenLayer, open }) {
  const chart = byId("heat-map");
  const medians = names.map((_, layer) => medianLog(series, layer));
  const scope = () => findModule(tree, view.get("module")) ?? tree;
  let shown;

  paint(["module", "layer"], () => {
    const rows = rowsUnder(scope());
    const steps = chosenSteps(series.extent);
    const letters = chart.clientWidth < 600 ? 16 : 36;
    const left = 15 + 6.5 * Math.min(letters, Math.max(...rows.map((row) => row.name.length)));
    const width = Math.max(chart.clientWidth - left, 100);
    const columns = columnsOf(steps, series.stride, width / CELL_PIXELS);
    const cells = rows.map((row) => extremeCells(series, row.layers, medians, steps, columns));
    const rings = placeAlerts(alerts, rows, cells, steps, columns);
    shown = { rows, cells, isRingWider: width / columns.count < RING_PIXELS };

    const rowPixels = Math.min(18, Math.max(5, Math.floor(560 / rows.length)));
    const labelled = upTo(rows.length).filter((y) => y % Math.ceil(13 / rowPixels) === 0);
    const chosen = rows.findIndex((row) => row.layers.includes(chosenLayer()));
    const outline = {
      type: "rect", xref: "paper", x0: 0, x1: 1, y0: chosen - 0.5, y1: chosen + 0.5,
      line: { color: colour("link"), width: 1 },
    };
    chart.style.height = `${rows.length * rowPixels + 70}px`;
    plot(chart, steps, [cellTrace(names, cells, columns), ringTrace(rings, rowPixels)], {
      margin: { l: left, r: 12, t: 26, b: 44, autoexpand: false },
      shapes: chosen < 0 ? [] : [outline],
      yaxis: axis({
        range: [rows.length - 0.5, -0.5], showgrid: false, tickfont: { size: 11 }, tickvals: labelled,
        ticktext: labelled.map((y) => asText(shortened(rows[y].name, letters))),
      }),
    });
  });
  follow(["module"], () => drawPath(scope(), tree, frozen));

  onSingleClick(chart, ({ pointNumber: [y, x] }) => {
    const [row, cells] = [shown.rows[y], shown.cells[y]];
    const { layer } = cells[x];
    // A ring that is wider than its cell takes the clicks beside it, in its own row only.
    const { alert } = (shown.isRingWider ? [x, x - 1, x + 1] : [x]).map((at) => cells[at]).find((near) => near?.alert) ?? {};
    if (row.children.length) {
      choose({ module: row.name, layer: names[layer], step: null, kind: null }, { isJump: true });
    } else {
      const ofAlert = alert ? { step: alert.step, kind: alert.kind } : {};
      open(new URLSearchParams({ layer: names[layer], ...ofAlert }), { isJump: true, keepsZoom: true });
    }
  });
}

// Plotly also reports both halves of a double-click as clicks, so each waits for a second one.
function onSingleClick(chart, act) {
  let timer;
  let isSecond = false;
  const cancel = (isDouble) => {
    clearTimeout(timer);
    isSecond = isDouble;
  };
  chart.addEventListener("mousedown", (event) => cancel(event.detail > 1), true);
  chart.addEventListener("touchstart", () => cancel(false), { capture: true, passive: true });
  chart.on("plotly_doubleclick", () => cancel(true));
  chart.on("plotly_click", ({ points: [point] }) => {
    clearTimeout(timer);
    if (!isSecond) timer = setTimeout(() => act(point), DOUBLE_CLICK_MS);
  });
}

function medianLog(series, layer) {
  const middles = [];
  series.eachBin("norm", layer, series.extent, (first, last, low, high) => {
    if (high > 0 && high < Infinity) middles.push(high * (low || high));
  });
  return Math.log10(Float64Array.from(middles).sort()[middles.length >> 1]) / 2;
}

// A browser would drop cells that are smaller than a pixel, so a column may cover several steps.
function columnsOf([from, to], stride, most) {
  const width = stride * Math.ceil((to - from + 1) / stride / most);
  const count = Math.ceil((to - from + 1) / width);
  const at = (step) => Math.min(Math.max(Math.floor((step - from) / width), 0), count - 1);
  return { count, at, edges: upTo(count + 1).map((x) => from + x * width - 0.5) };
}

// For each column, the layer and the bin that are the most decades from that layer's median.
function extremeCells(series, layers, medians, steps, columns) {
  const cells = upTo(columns.count).map(() => ({ distance: -1, layer: layers[0] }));
  for (const layer of layers) {
    series.eachBin("norm", layer, steps, (first, last, low, high, next) => {
      if (!(high > 0)) return;
      const up = high === Infinity ? Infinity : Math.log10(high) - medians[layer] || 0;
      const down = (low > 0 && Math.log10(low) - medians[layer]) || 0;
      const value = up >= -down ? up : down;
      const distance = Math.abs(value);
      for (let x = columns.at(first), end = columns.at(next - 1); x <= end; ++x) {
        if (distance > cells[x].distance) cells[x] = { distance, value, layer, first, last };
      }
    });
  }
  return cells;
}

// Gives each cell its worst alert, and returns where the rings go.
function placeAlerts(alerts, rows, cells, [from, to], columns) {
  const rowOf = [];
  rows.forEach((row, y) => row.layers.forEach((layer) => (rowOf[layer] = y)));
  const rings = [];
  for (const alert of alerts.filter(({ step }) => step >= from && step <= to)) {
    const x = columns.at(alert.step);
    for (const [first, last] of alert.spans) {
      for (let layer = first; layer <= last; ++layer) {
        const y = rowOf[layer];
        if (y === undefined || cells[y][x].alert) continue;
        cells[y][x].alert = alert;
        rings.push({ x: alert.step, y });
      }
    }
  }
  return rings;
}

function cellTrace(names, cells, columns) {
  const eachCell = (pick) => cells.map((row) => row.map(pick));
  const shade = ({ value = NaN }) => {
    if (Number.isFinite(value)) return Math.min(Math.max(value, -DECADES), DECADES);
    return value === Infinity ? NONFINITE : NO_VALUE;
  };
  const labels = new Map();
  const describe = ({ value, layer, first, last, alert }) => {
    if (!labels.has(layer)) labels.set(layer, asText(names[layer]));
    const size = value === Infinity ? "NaN or inf" : `${digits(10 ** value, 2)} times its median`;
    const found = value === undefined ? "frozen, no gradient, or not logged" : `${stepsText(first, last)}: ${size}`;
    const ofAlert = alert ? `<br>alert at step ${whole(alert.step)}: ${asText(alert.kind)}` : "";
    return `${labels.get(layer)}<br>${found}${ofAlert}`;
  };
  const stops = [[NO_VALUE, "no-value"], [-DECADES, "small"], [0, "usual"], [DECADES, "large"], [NONFINITE, "nonfinite-cell"]];
  return {
    type: "heatmap", x: columns.edges, y: upTo(cells.length + 1).map((y) => y - 0.5),
    z: eachCell(shade), text: eachCell(describe), hoverinfo: "text", showscale: false, zmin: NO_VALUE, zmax: NONFINITE,
    colorscale: stops.map(([value, name]) => [(value - NO_VALUE) / (NONFINITE - NO_VALUE), colour(name)]),
  };
}

// Rings take no part in hovering, or they would catch the clicks on the rows beside them.
const ringTrace = (rings, rowPixels) => ({
  type: "scatter", mode: "markers", hoverinfo: "skip", showlegend: false,
  x: rings.map(({ x }) => x), y: rings.map(({ y }) => y),
  marker: { symbol: "circle-open", size: Math.min(rowPixels, RING_PIXELS), color: colour("ring"), line: { width: 1.5 } },
});

function drawPath(node, tree, frozen) {
  const parts = node === tree ? [] : [node.name];
  for (let above = node.parent; above; above = above.parent) {
    const [text, module] = above === tree ? ["All parameters", null] : [above.name, above.name];
    parts.unshift(button(text, () => choose({ module }, { isJump: true })), " › ");
  }
  const hasModules = rowsUnder(node).some((row) => row.children.length);
  const hint = `${describeParameters(node, frozen)}, grouped by module. Click a row to open it.`;
  byId("module-path").replaceChildren(...parts, " ", hasModules ? element("span", { className: "quiet" }, hint) : "");
}
