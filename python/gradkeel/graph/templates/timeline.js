const section = document.currentScript.parentElement;
const chart = section.querySelector(".graph-timeline");
const data = JSON.parse(section.querySelector("[type='application/json']").textContent);
const colours = {
  parameter: "#7f9bb8", buffer: "#b9c6d6", optimizer_state: "#e0c95a", input: "#8dd3c7", external: "#cccccc",
  activation: "#f2a65a", gradient: "#8fbf6f", temporary: "#c98bb9",
};
// Plotly reads some HTML in its labels.
const labels = data.labels.map((text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;"));
const traces = data.series.map(([kind, bytes], index) => ({
  x: data.positions, y: bytes, name: kind, stackgroup: "alive", text: labels,
  line: { width: 0, shape: "hvh" }, fillcolor: colours[kind],
  hovertemplate: index + 1 === data.series.length ? "%{y:.3s}B, at %{text}" : "%{y:.3s}B",
}));
const [position, bytes, size] = data.peak;

// Plotly cannot read CSS variables, so it is given the colours that they stand for at present.
const resolved = (variable) => {
  chart.style.color = `var(${variable})`;
  return getComputedStyle(chart).color;
};

const draw = () => {
  const [paper, rule, text] = ["--paper", "--rule", "--text"].map(resolved);
  const annotations = [{ x: position, y: bytes, text: `peak, ${size}`, ax: -50, ay: -18, arrowcolor: text }];
  const shapes = [];
  if (data.backward !== null) {
    const x = data.backward;
    const line = { dash: "dot", width: 1, color: text };
    shapes.push({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line });
    annotations.push({ x, yref: "paper", y: 0, text: "backward", showarrow: false, xanchor: "left", bgcolor: paper });
  }
  const axis = { gridcolor: rule, zerolinecolor: rule, spikecolor: text };
  Plotly.react(chart, traces, {
    height: 340, margin: { l: 55, r: 10, t: 25, b: 40 }, hovermode: "x unified", annotations, shapes,
    paper_bgcolor: paper, plot_bgcolor: paper, font: { color: text }, uirevision: "kept",
    xaxis: { ...axis, title: { text: "node" } }, yaxis: { ...axis, tickformat: "~s", ticksuffix: "B" },
    showlegend: true, legend: { orientation: "h", y: -0.25, traceorder: "normal" },
  }, { responsive: true, displayModeBar: false });
};
draw();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
