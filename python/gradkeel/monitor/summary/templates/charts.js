// What all charts share: their colours, their size and their zoom.

// The buttons are listed because Plotly's own choice includes one that uploads the chart.
const BUTTONS = [["toImage"], ["zoom2d", "pan2d"], ["zoomIn2d", "zoomOut2d"]];
const DOUBLE_CLICK_MS = 400;
const OPTIONS = {
  displaylogo: false, modeBarButtons: BUTTONS, showTips: false, showAxisRangeEntryBoxes: false,
  doubleClick: false, doubleClickDelay: DOUBLE_CLICK_MS,
};
const LINE_COLOURS = 6;
const painters = [];
const colours = new Map();

// Plotly reads tags in its labels.
const asText = (name) => name.replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);
const shortened = (name, length) => (name.length > length ? `…${name.slice(1 - length)}` : name);

// Returns what a variable of the style sheet comes to in the present colour scheme.
function colour(name, opacity = 1) {
  if (!colours.has(name)) {
    const probe = document.body.appendChild(element("i", { style: `color: var(--${name})` }));
    colours.set(name, getComputedStyle(probe).color.match(/[\d.]+/g).slice(0, 3));
    probe.remove();
  }
  return `rgba(${colours.get(name)},${opacity})`;
}
const lineColour = (index) => `line-${index % LINE_COLOURS}`;

// Like follow(), for a chart, which also depends on the zoom, the window and the colour scheme.
function paint(keys, draw) {
  painters.push(draw);
  follow(["from", "to", ...keys], draw);
}

function repaint() {
  colours.clear();
  for (const draw of painters) draw();
}

const zoomOut = () => choose({ from: null, to: null });

function shareZoom(chart) {
  chart.on("plotly_doubleclick", () => setTimeout(zoomOut));
  chart.on("plotly_relayout", (changes) => {
    if (!Object.keys(changes).some((key) => key.startsWith("xaxis.range"))) return;
    const [from, to] = chart.layout.xaxis.range.map(Math.round);
    // Plotly has to finish with its own change first. The zoom may come to what it was before.
    setTimeout(view.get("from") === `${from}` && view.get("to") === `${to}` ? repaint : () => choose({ from, to }));
  });
}

const axis = (more) => ({
  gridcolor: colour("rule"), zeroline: false, fixedrange: true, exponentformat: "e", minorloglabels: "complete", ...more,
});

// The size is always given. Left to Plotly, a chart loses its height when the window changes.
function plot(chart, [from, to], traces, layout) {
  const isNew = !chart.data;
  const margin = Math.max(0.5, (to - from) / 200);
  Plotly.react(chart, traces, {
    width: chart.clientWidth, height: chart.clientHeight,
    margin: { l: 60, r: 12, t: 30, b: 44 },
    font: { family: "system-ui, sans-serif", color: colour("text") },
    paper_bgcolor: colour("paper", 0), plot_bgcolor: colour("paper", 0),
    modebar: { bgcolor: colour("paper", 0.8), color: colour("quiet"), activecolor: colour("link") },
    hoverlabel: { bgcolor: colour("shade"), bordercolor: colour("rule"), font: { color: colour("text") } },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", itemdoubleclick: false },
    dragmode: chart.layout?.dragmode ?? "zoom",
    xaxis: axis({
      range: [from - margin, to + margin], fixedrange: false, showgrid: false, tickformat: ",d",
      dtick: to - from < 8 ? 1 : undefined, title: { text: "step", standoff: 4 },
    }),
    ...layout,
  }, OPTIONS);
  if (isNew) shareZoom(chart);
}

function startCharts(extent) {
  follow(["from", "to"], () => {
    const [from, to] = chosenSteps(extent);
    byId("zoom").hidden = from === extent[0] && to === extent[1];
    byId("zoom").replaceChildren(`Showing ${stepsText(from, to)} `, button("Show all steps", zoomOut));
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", repaint);
  let width = document.body.clientWidth;
  let timer;
  new ResizeObserver(() => {
    if (width === document.body.clientWidth) return;
    width = document.body.clientWidth;
    clearTimeout(timer);
    timer = setTimeout(repaint, 100);
  }).observe(document.body);
}
