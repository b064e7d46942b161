"use strict";

const source = document.getElementById("run-data");
const { names, ranges, marks, otherMarks, ...packed } = JSON.parse(source.textContent);
const unpacked = (texts) =>
  Object.fromEntries(
    Object.entries(texts).map(([name, text]) => [
      name,
      new Float32Array(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer),
    ]),
  );
const series = unpacked(packed.series);
const scalars = unpacked(packed.scalars); // each bin's low, and then each bin's high
const steps = ranges.map(([first, last]) => (first + last) / 2);
const choice = document.getElementById("layer-choice");
const heatMap = document.getElementById("heat-map");
// The buttons are listed because Plotly's own choice includes one that uploads the chart.
const BUTTONS = [["toImage"], ["zoom2d", "pan2d"], ["zoomIn2d", "zoomOut2d", "resetScale2d"]];
const OPTIONS = { responsive: true, displaylogo: false, modeBarButtons: BUTTONS };
const DECADES = 2; // where the heat map's colours saturate
const CELL_PIXELS = 3;
const MAX_ROWS = 160;
const MAX_LINES = 6;
const LOG_AXIS = { type: "log", exponentformat: "e" };

const upTo = (count) => Array.from({ length: count }, (_, index) => index);
// Plotly reads tags in its labels.
const asText = (name) => name.replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);
const shortened = (name, length) => (name.length > length ? `…${name.slice(1 - length)}` : name);
const stepsText = (first, last) => (first === last ? `step ${first}` : `steps ${first} to ${last}`);

function row(name, layer) {
  const start = layer * steps.length;
  return series[name] ? Array.from(series[name].subarray(start, start + steps.length)) : [];
}

function layout(height, more) {
  const margin = { l: 60, r: 10, t: 30, b: 40 };
  const legend = { orientation: "h", x: 0, y: 1, yanchor: "bottom" };
  const xaxis = { title: { text: "step" }, zeroline: false };
  return { height, margin, legend, xaxis, font: { family: "system-ui, sans-serif" }, ...more };
}

// For each bin, how many decades the layer's norm is from its median: Infinity if it was not
// finite, and NaN if it had no gradient.
function departures(layer) {
  const low = row("low", layer);
  const high = row("high", layer);
  const middles = high.map((value, bin) => Math.log10(value * (low[bin] || value)) / 2);
  const known = middles.filter(Number.isFinite).sort((a, b) => a - b);
  const median = known[known.length >> 1];
  return high.map((value, bin) => {
    if (value === Infinity || !(value > 0)) return value || NaN;
    const up = Math.log10(value) - median;
    const down = low[bin] > 0 ? Math.log10(low[bin]) - median : 0;
    return up >= -down ? up : down;
  });
}
const departuresByLayer = names.map((_, layer) => departures(layer));

// A browser would drop cells that are smaller than a pixel, so they are joined here.
function drawHeatMap() {
  const letters = heatMap.clientWidth < 600 ? 14 : 36;
  const left = 15 + 6.5 * Math.min(letters, names.reduce((most, name) => Math.max(most, name.length), 0));
  const width = Math.max(heatMap.clientWidth - left - 10, 100);
  const binsPerCell = Math.ceil((steps.length * CELL_PIXELS) / width);
  const layersPerCell = Math.ceil(names.length / MAX_ROWS);
  const columns = upTo(Math.ceil(steps.length / binsPerCell));
  const rows = upTo(Math.ceil(names.length / layersPerCell));
  const spans = columns.map((column) => {
    const covered = ranges.slice(column * binsPerCell, (column + 1) * binsPerCell);
    return [covered[0][0], covered.at(-1)[1]];
  });
  const cells = rows.map((y) =>
    columns.map((x) => {
      let worst = { value: NaN, layer: y * layersPerCell };
      const lastLayer = Math.min((y + 1) * layersPerCell, names.length);
      for (let layer = y * layersPerCell; layer < lastLayer; ++layer) {
        for (const value of departuresByLayer[layer].slice(x * binsPerCell, (x + 1) * binsPerCell)) {
          const isWorse = Math.abs(value) > Math.abs(worst.value);
          if (isWorse || Number.isNaN(worst.value)) worst = { value, layer };
        }
      }
      return { ...worst, x };
    }),
  );
  const eachCell = (pick) => cells.map((line) => line.map(pick));
  const describe = ({ value, layer, x }) => {
    const size = value === Infinity ? "not finite" : `${(10 ** value).toPrecision(2)}x its median`;
    return `${asText(names[layer])}<br>${stepsText(...spans[x])}<br>${size}`;
  };
  const edges = [...spans.map(([first]) => first - 0.5), spans.at(-1)[1] + 0.5];
  const grid = {
    type: "heatmap", x: edges, y: [...rows, rows.length].map((y) => y - 0.5),
    text: eachCell(describe), hoverinfo: "text", hoverongaps: false,
    customdata: eachCell((cell) => cell.layer),
  };
  const finite = {
    ...grid, z: eachCell((cell) => (Number.isFinite(cell.value) ? cell.value : null)),
    zmin: -DECADES, zmax: DECADES, colorscale: [[0, "#2166ac"], [0.5, "#f7f7f7"], [1, "#b2182b"]],
    colorbar: {
      orientation: "h", y: 1, yanchor: "bottom", thickness: 10, len: 240, lenmode: "pixels",
      tickvals: [-2, -1, 0, 1, 2], ticktext: ["1/100", "1/10", "1", "10", "100"],
    },
  };
  const nonfinite = {
    ...grid, z: eachCell((cell) => (cell.value === Infinity ? 1 : null)),
    showscale: false, colorscale: [[0, "#000"], [1, "#000"]],
  };
  const cellOf = ([bin, layer]) => `${Math.floor(bin / binsPerCell)} ${Math.floor(layer / layersPerCell)}`;
  const shown = [...new Map(marks.map((mark) => [cellOf(mark), mark])).values()];
  const alerts = {
    type: "scatter", mode: "markers", hoverinfo: "text", showlegend: false,
    x: shown.map(([, , , step]) => step),
    y: shown.map(([, layer]) => Math.floor(layer / layersPerCell)),
    text: shown.map(([, layer, kind, step]) => `${asText(names[layer])}<br>step ${step}: ${kind}`),
    customdata: shown.map(([, layer]) => layer),
    marker: { symbol: "circle-open", size: 9, color: "#d97706", line: { width: 2 } },
  };

  const rowPixels = Math.min(18, Math.max(CELL_PIXELS, Math.floor(480 / rows.length)));
  const labelled = rows.filter((y) => y % Math.ceil(14 / rowPixels) === 0);
  const yaxis = {
    range: [rows.length - 0.5, -0.5], showgrid: false, zeroline: false, tickvals: labelled,
    ticktext: labelled.map((y) => asText(shortened(names[y * layersPerCell], letters))),
    tickfont: { size: 11 },
  };
  const xaxis = { title: { text: "step" }, range: [edges[0], edges.at(-1)], showgrid: false, zeroline: false };
  const margin = { l: left, r: 10, t: 55, b: 40, autoexpand: false };
  const more = { xaxis, yaxis, margin, plot_bgcolor: "#c9ced6" };
  return Plotly.react(heatMap, [finite, nonfinite, alerts], layout(rows.length * rowPixels + 95, more), OPTIONS);
}

function upright(step, color = "#f3c98b") {
  return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, layer: "below", line: { color, width: 2 } };
}

// Draws each bin's highest value, so that no spike is lost. Black lines mark NaN or inf.
function drawScalars(id, labels, kind, title) {
  if (!document.getElementById(id) || !labels.length) return;
  const highs = (name) => Array.from(scalars[name].subarray(steps.length));
  const traces = labels.map(([name, label]) => ({
    x: steps, y: highs(name).map((value) => (Number.isFinite(value) ? value : null)),
    name: asText(shortened(label, 30)), mode: steps.length > 20 ? "lines" : "lines+markers",
    connectgaps: true, line: { width: 1.2 },
  }));
  const nonfinite = highs(labels[0][0]).flatMap((value, bin) => (value === Infinity ? [steps[bin]] : []));
  const shapes = [
    ...otherMarks.filter((mark) => mark[0] === kind).map(([, step]) => upright(step)),
    ...nonfinite.map((step) => upright(step, "#000")),
  ];
  const isPositive = traces.every((trace) => trace.y.every((value) => value === null || value > 0));
  const yaxis = { ...(isPositive ? LOG_AXIS : {}), title: { text: title } };
  Plotly.react(id, traces, layout(280, { yaxis, shapes, showlegend: true }), OPTIONS);
}

// The series of this statistic that reach highest.
function largest(statistic) {
  const peak = (name) => scalars[name].reduce((most, value) => (value > most ? value : most), -Infinity);
  return Object.keys(scalars)
    .filter((name) => name.startsWith(`${statistic}/`))
    .map((name) => [name, name.slice(statistic.length + 1), peak(name)])
    .sort((a, b) => b[2] - a[2])
    .slice(0, MAX_LINES);
}

function drawRun() {
  const known = (labels) => labels.filter(([name]) => name in scalars);
  drawScalars("loss", [...known([["loss", "loss"]]), ...largest("loss")], "loss", "loss");
  drawScalars("global-norm", known([["global_norm", "before clipping"]]), null, "global gradient norm");
  drawScalars("outputs", largest("activation_rms"), "activation", "RMS of output");
  drawScalars("logits", largest("attention_logit"), "activation", "largest attention logit");
}

function drawLayer(layer) {
  choice.value = layer;
  const mode = steps.length > 1 ? "lines" : "markers";
  const line = (key, name, style, more) => ({
    x: steps, y: row(key, layer).map((value) => (Number.isFinite(value) ? value : null)),
    mode, name, line: { width: 1.2, ...style }, ...more,
  });
  const own = marks.filter((mark) => mark[1] === layer);
  const shapes = own.map(([, , , step]) => upright(step));
  const [low, high] = [row("low", layer), row("high", layer)];
  const isDrawable = (value) => value > 0 && value < Infinity;
  const top = Math.max(1e-30, ...high.filter(isDrawable));
  const markHeight = ([bin, , kind]) => {
    const value = (kind === "vanishing" ? low : high)[bin];
    return isDrawable(value) ? value : top;
  };
  const norms = [
    line("exploding", "exploding threshold", { color: "#d6837e" }),
    line("vanishing", "vanishing threshold", { color: "#7fb0d8" }),
    line("low", "lowest norm", { color: "#1c2430" }, { showlegend: false }),
    line("high", "norm", { color: "#1c2430" }, { fill: "tonexty", fillcolor: "rgba(28,36,48,0.3)" }),
    {
      x: own.map(([, , , step]) => step), y: own.map(markHeight), mode: "markers", name: "alert",
      text: own.map(([, , kind, step]) => `step ${step}: ${kind}`), hoverinfo: "text",
      marker: { symbol: "circle-open", size: 11, color: "#d97706", line: { width: 2 } },
    },
  ];
  Plotly.react("norms", norms, layout(360, { yaxis: { ...LOG_AXIS }, shapes }), OPTIONS);
  if (series.update_ratio) {
    const ratio = [line("update_ratio", "update norm over weight norm", { color: "#8b4fb3" })];
    Plotly.react("update-ratio", ratio, layout(240, { yaxis: { ...LOG_AXIS }, showlegend: true }), OPTIONS);
  }
  const entropy = [line("entropy", "entropy, in nats", { color: "#2f7d4f" })];
  Plotly.react("entropy", entropy, layout(240, { showlegend: true }), OPTIONS);

  const betas = document.getElementById("betas");
  if (!series.beta1) {
    betas.className = "quiet";
    betas.textContent = "No betas were recorded. They come from BGEAdam's own read of the gradients.";
    return;
  }
  const traces = [
    line("beta1", "beta1 (left)", { color: "#1f5fa8" }),
    line("beta2", "beta2 (right)", { color: "#8b4fb3" }, { yaxis: "y2" }),
  ];
  const yaxis2 = { overlaying: "y", side: "right", showgrid: false, tickmode: "auto", automargin: true };
  Plotly.react(betas, traces, layout(240, { yaxis2 }), OPTIONS);
}

names.forEach((name, layer) => choice.add(new Option(name, layer)));
choice.addEventListener("change", () => drawLayer(Number(choice.value)));
document.addEventListener("click", ({ target }) => {
  if (target.dataset?.layer) drawLayer(Number(target.dataset.layer));
});
drawHeatMap().then(() =>
  heatMap.on("plotly_click", ({ points: [point] }) => {
    drawLayer(point.customdata);
    choice.scrollIntoView({ behavior: "smooth" });
  }),
);
let resizing;
addEventListener("resize", () => {
  clearTimeout(resizing);
  resizing = setTimeout(drawHeatMap, 200);
});
drawRun();
drawLayer(Number(source.dataset.firstLayer));
